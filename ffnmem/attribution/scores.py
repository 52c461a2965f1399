"""What an attribution method is given, and what it returns."""

from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from ffnmem.errors import check_count
from ffnmem.model.prompts import At


@dataclass(frozen=True)
class Request:
    """The options of `attribute` that a method may need."""

    at: At
    top_k: int | None = None
    by_position: bool = False
    steps: int | None = None

    def check(self, method: str) -> None:
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.steps is not None:
            check_count("steps", self.steps)
            if method != "integrated_gradients":
                raise ValueError(f"steps belongs to integrated_gradients, not to {method!r}.")

    def pooled(self, scores: Float[Tensor, "layer position neuron"]) -> Float[Tensor, "layer place neuron"]:
        """Scores that add up over positions, as one place unless the positions are kept apart."""
        return scores if self.by_position else scores.sum(1, keepdim=True)


@dataclass(frozen=True)
class Scores:
    """One prompt's scores. A neuron that the method didn't score has NaN. `columns` broadcast to `score`."""

    activation: Float[Tensor, "layer position neuron"]
    score: Float[Tensor, "layer place neuron"]
    columns: dict[str, Tensor] = field(default_factory=dict)
