"""What an attribution method is given, and what it returns."""

from dataclasses import dataclass, field
from numbers import Real

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ffnmem.engine.variants import SITES
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.places import At
from ffnmem.model.prompts import Prompt
from ffnmem.units import Kind, Units, existing
from ffnmem.validation import check_count, check_repeats


@dataclass(frozen=True)
class Request:
    """The options of `attribute` that a method may need. `heads` is their number, when they are the units."""

    at: At
    top_k: int | None = None
    by_position: bool = False
    steps: int | None = None
    tolerance: float | None = None
    neurons: Units | None = None
    heads: int | None = None

    @property
    def kind(self) -> Kind:
        return "head" if self.heads else "neuron"

    @property
    def site(self) -> Site:
        return SITES[self.kind]

    def check(self, method: str) -> None:
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.steps is not None:
            check_repeats("steps", self.steps)
        if self.tolerance is not None and not (isinstance(self.tolerance, Real) and 0 < self.tolerance < 1):
            raise ValueError(f"tolerance must be a number between 0 and 1, not {self.tolerance!r}.")
        given = [name for name in ("steps", "tolerance") if getattr(self, name) is not None]
        if given and method != "integrated_gradients":
            raise ValueError(f"{given[0]} belongs to integrated_gradients, not to {method!r}.")
        if len(given) > 1:
            raise ValueError("Give steps for a fixed sum or tolerance for an adaptive one, not both.")
        if method == "logprob_increase" and self.heads:
            raise ValueError("'logprob_increase' is defined for neurons alone. For heads, use 'direct'.")
        if method in ("direct", "logprob_increase") and self.at != "answer":
            raise ValueError(
                f"{method!r} is not defined at={self.at!r}: it reads a neuron's value straight off the "
                "position that predicts the answer. Use at='answer', or another method."
            )

    def pooled(self, scores: Float[Tensor, "*layer position neuron"]) -> Float[Tensor, "*layer place neuron"]:
        """Add up the scores of a head's entries, and those of the positions unless they are kept apart."""
        scores = scores.unflatten(-1, (self.heads, -1)).sum(-1) if self.heads else scores
        return scores if self.by_position else scores.sum(-2, keepdim=True)

    def activations(
        self, values: Float[Tensor, "layer position entry"]
    ) -> Float[Tensor, "layer position unit"]:
        """A head's activation is the length of its output."""
        return values.unflatten(-1, (self.heads, -1)).norm(dim=-1) if self.heads else values

    def places(self, prompt: Prompt) -> list[tuple[int, ...]]:
        """The groups of positions at which a neuron gets one score."""
        positions = prompt.positions(self.at)
        return [(position,) for position in positions] if self.by_position else [positions]

    def wanted(self, model: Model, prompt: Prompt) -> Bool[Tensor, "layer place neuron"]:
        wanted = torch.from_numpy(existing(model, self.kind) & (self.neurons is None))[:, None]
        if self.neurons is not None:
            layer, neuron = torch.from_numpy(self.neurons.of(prompt.fact)).T
            wanted[layer, 0, neuron] = True
        return wanted.to(model.device).expand(-1, len(self.places(prompt)), -1)


@dataclass(frozen=True)
class Scores:
    """One prompt's scores. A neuron that the method didn't score has NaN. `columns` broadcast to `score`."""

    activation: Float[Tensor, "layer position neuron"]
    score: Float[Tensor, "layer place neuron"]
    columns: dict[str, Tensor] = field(default_factory=dict)
