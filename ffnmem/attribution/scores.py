"""What an attribution method is given, and what it returns."""

from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from ffnmem.model.prompts import At


@dataclass(frozen=True)
class Request:
    """The options of `attribute` that a method may need."""

    at: At
    top_k: int | None
    by_position: bool
    steps: int | None = None

    def pooled(self, scores: Float[Tensor, "layer position neuron"]) -> Float[Tensor, "layer place neuron"]:
        """Scores that add up over positions, as one place unless the positions are kept apart."""
        return scores if self.by_position else scores.sum(1, keepdim=True)


@dataclass(frozen=True)
class Scores:
    """One prompt's scores. A neuron that the method didn't score has NaN. `columns` broadcast to `score`."""

    activation: Float[Tensor, "layer position neuron"]
    score: Float[Tensor, "layer place neuron"]
    columns: dict[str, Tensor] = field(default_factory=dict)
