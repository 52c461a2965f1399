"""What a method asks of the engine, and what it gets back.

A variant is one forward pass of a prompt with some steps applied. A step is a `Change` to activations or a
`Cut` in attention. A site is a named tensor in each layer, such as "neurons" or "residual"; they are listed
in `model/network.py`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import current
from ffnmem.units import Kind, Pairs


@dataclass(frozen=True, slots=True)
class Change:
    """`x ← scale · x + shift` at some positions of a site, for the given `units` or all of them.

    `shift` broadcasts to (position, unit). Changes are made in the order of their `stage`, and
    those of one stage must not overlap. Negative stages come before the reads.
    """

    site: Site
    layer: int
    positions: Sequence[int]
    units: Sequence[int] | Int[ndarray, " unit"] | None = None
    scale: float = 1.0
    shift: Tensor | None = None
    stage: int = 0

    def moved(self, rows: Sequence[int], positions: Sequence[int]) -> "Change":
        """A copy that acts at `positions`. `rows` gives each one's index in the original `positions`."""
        by_position = self.shift is not None and self.shift.ndim == 2
        return replace(self, positions=positions, shift=self.shift[list(rows)] if by_position else self.shift)  # type: ignore[index]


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

    def moved(self, _rows: Sequence[int], positions: Sequence[int]) -> "Cut":
        return replace(self, positions=positions)


Step = Change | Cut
AnyStep = TypeVar("AnyStep", bound=Step)
Steps = Callable[[Passage], Sequence[Step]]
Objective = Callable[[Passage, Float[Tensor, "answer vocabulary"]], Float[Tensor, ""]]
SITES: dict[Kind, Site] = {"neuron": "neurons", "head": "channels"}


@dataclass(frozen=True, slots=True, eq=False)
class Variant:
    """One forward pass of a prompt. Gradients are of `objective` if given, or else of the outcome's `score`.

    `others` holds a variant for each of `prompt.others`, which are the prompt with an alias or a rival
    answer. If it is empty, those prompts get this variant's changes, reads and cuts at the corresponding
    positions.
    """

    prompt: Passage
    changes: Sequence[Change] = ()
    reads: Sequence[Read] = ()
    cuts: Sequence[Cut] = ()
    objective: Objective | None = None
    others: Sequence["Variant"] = ()

    @classmethod
    def of(cls, prompt: Passage, steps: Steps, reads: Sequence[Read] = ()) -> "Variant":
        own = steps(prompt)
        changes, cuts = [s for s in own if isinstance(s, Change)], [s for s in own if isinstance(s, Cut)]
        others = [] if reads else [cls.of(other, steps) for other in prompt.others]
        return cls(prompt, changes, reads, cuts, others=others)


@dataclass(slots=True)
class Outcome:
    """The result of running a variant. `values` and `gradients` hold one fp32 tensor for each of its reads.

    `logprob` is the log of the summed probabilities of the answer and its aliases. `margin` is `logprob`
    minus the log-probability of the rival answer, if there is one.
    """

    logprob: float = 0.0
    margin: float | None = None
    objective: float = math.nan
    rank: int = 0
    prediction: tuple[int, ...] = ()
    log_probs: Float[Tensor, "answer vocabulary"] | None = None
    values: list[Float[Tensor, "position unit"]] = field(default_factory=list)
    gradients: list[Float[Tensor, "position unit"]] = field(default_factory=list)
    summed_products: list[Float[Tensor, "position unit"]] | None = None

    @property
    def prob(self) -> float:
        return math.exp(self.logprob)

    @property
    def score(self) -> float:
        return self.logprob if self.margin is None else self.margin

    @property
    def products(self) -> list[Float[Tensor, "position unit"]]:
        """Value × gradient for each read: the gradient of `score` in a factor on those activations."""
        return self.summed_products or [a * b for a, b in zip(self.values, self.gradients, strict=True)]


def change_units(
    pairs: Pairs,
    positions: Sequence[int],
    *,
    scale: float = 0.0,
    shift: Float[Tensor, "layer *position unit"] | None = None,
    site: Site = "neurons",
) -> list[Change]:
    """Scale the units, by default to zero, and add their entries of `shift`, which covers every unit."""
    pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
    layers, starts = (own.tolist() for own in np.unique(pairs[:, 0], return_index=True))
    if shift is not None:
        shift = shift.movedim(0, -2)[..., *torch.from_numpy(pairs.T.copy()).to(shift.device)]
    return [
        Change(site, layer, positions, pairs[a:b, 1], scale, None if shift is None else shift[..., a:b])
        for layer, (a, b) in zip(layers, pairwise([*starts, len(pairs)]), strict=True)
    ]


def entries(model: Model, kind: Kind, pairs: Pairs) -> Pairs:
    """The units' entries in their site's tensor. A head has a slice of the output projection's input."""
    size = model.head_size if kind == "head" else 1
    return np.stack([pairs[:, 0].repeat(size), (pairs[:, 1:] * size + np.arange(size)).ravel()], axis=1)


def staged(steps: Iterable[Steps], passage: Passage, first: int = 0) -> list[Step]:
    """Several interventions' steps on a passage, each acting on what the one before has left."""
    return [
        replace(step, stage=stage) if stage and isinstance(step, Change) else step
        for stage, own in enumerate(steps, first)
        for step in own(passage)
    ]


def in_force(model: Model, passage: Passage) -> list[Step]:
    """The steps of the interventions that `applied` has put in force."""
    bound = current().in_force.get(model.bridge, ())
    return staged((steps for _, steps in bound), passage, -len(bound))


def within(steps: Iterable[AnyStep], start: int, stop: int) -> Iterable[AnyStep]:
    """The parts of the steps that act on the positions from `start` up to `stop`."""
    for step in steps:
        if rows := [row for row, position in enumerate(step.positions) if start <= position < stop]:
            yield step.moved(rows, [step.positions[row] for row in rows])  # type: ignore[misc]
