"""What a method asks of the engine, and what it gets back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage


@dataclass(frozen=True, slots=True)
class Change:
    """`x ← scale · x + shift` at some positions of a site, for the given `units` or all of them.

    `scale` and `shift` broadcast to (position, unit). A variant's changes must not overlap.
    """

    site: Site
    layer: int
    positions: Sequence[int]
    units: Sequence[int] | Int[ndarray, " unit"] | None = None
    scale: float | Tensor = 1.0
    shift: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Read:
    """Ask for a site's value before the changes made there, and for the gradient after them.

    The gradient in a change's `shift` is thus `gradient`, and in its `scale` it is `value * gradient`.
    """

    site: Site
    layer: int
    positions: Sequence[int]


@dataclass(frozen=True, slots=True)
class Cut:
    """In one layer, stop `positions` from attending to `sources`. A position always sees itself."""

    layer: int
    positions: Sequence[int]
    sources: Sequence[int]


@dataclass(frozen=True, slots=True, eq=False)
class Variant:
    """One forward pass of a prompt. Gradients are of the answer's log-probability, or else of `objective`."""

    prompt: Passage
    changes: Sequence[Change] = ()
    reads: Sequence[Read] = ()
    cuts: Sequence[Cut] = ()
    objective: Callable[[Float[Tensor, "answer vocabulary"]], Float[Tensor, ""]] | None = None


@dataclass(slots=True)
class Outcome:
    """What a variant gave. `values` and `gradients` hold one fp32 tensor for each of its reads."""

    logprob: float = 0.0
    objective: float = math.nan
    rank: int = 0
    prediction: tuple[int, ...] = ()
    log_probs: Float[Tensor, "answer vocabulary"] | None = None
    values: list[Float[Tensor, "position unit"]] = field(default_factory=list)
    gradients: list[Float[Tensor, "position unit"]] = field(default_factory=list)

    @property
    def prob(self) -> float:
        return math.exp(self.logprob)
