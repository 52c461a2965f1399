"""Interventions on activations: scale them, set them to their mean, or take them from another prompt."""

import math
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import KW_ONLY, dataclass
from functools import cache
from numbers import Real
from typing import Any

from torch import Tensor

from ffnmem.engine.batches import batches
from ffnmem.engine.reading import mean_activations, ordinary_text, read_site
from ffnmem.engine.variants import SITES, Change, Steps, change_units, entries
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact
from ffnmem.interventions.base import Intervention
from ffnmem.model.alignment import matching
from ffnmem.model.language_model import Model
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import Passage, encode
from ffnmem.units import Units


@dataclass(frozen=True)
class _OnUnits(Intervention):
    """`units` is given as a table or as pairs, and is held as `Units`."""

    units: Any
    _: KW_ONLY
    at: At = "all"

    def __post_init__(self) -> None:
        vars(self).update(units=Units.parse(self.units), at=as_place(self.at))

    def _changer(self, model: Model) -> Callable[[Passage, float, Tensor | None], list[Change]]:
        """The function that scales and shifts the units in a passage."""
        units = self.units.checked(model)

        def changes(passage: Passage, scale: float, shift: Tensor | None) -> list[Change]:
            own = entries(model, units.kind, units.of(getattr(passage, "fact", None)))
            return change_units(
                own, passage.positions(self.at), scale=scale, shift=shift, site=SITES[units.kind]
            )

        return changes


@dataclass(frozen=True)
class Scale(_OnUnits):
    """Multiply the units' activations by `factor` at the positions `at`. The default switches them off."""

    factor: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.factor, Real) or not math.isfinite(self.factor):
            raise ValueError(f"factor must be a finite number, not {self.factor!r}.")
        super().__post_init__()

    def steps(self, model: Model) -> Steps:
        changes = self._changer(model)
        return lambda passage: changes(passage, float(self.factor), None)


@dataclass(frozen=True)
class ToMean(_OnUnits):
    """Set the units to their mean on `corpus`, by default the package's own text in the prompt's language."""

    corpus: Corpus | None = None

    def steps(self, model: Model) -> Steps:
        site, changes = SITES[self.units.kind], self._changer(model)
        outside = copy_context()  # The means are taken later, when this intervention may be in force.
        means = cache(lambda texts: outside.run(mean_activations, model, texts or self.corpus, site))
        own_text = self.corpus is None
        return lambda p: changes(p, 0.0, means(tuple(ordinary_text(p)) if own_text else ()))


@dataclass(frozen=True)
class Patch(_OnUnits):
    """Give the units, at the positions `at`, the activations that they have in the prompt of `source`.

    Each wording takes from the source's wording of the same number, or failing that from its first.
    Prompts of unequal length are aligned by role: subject to subject, answer to answer.

    In a mixture of experts an activation includes its routing weight. So a neuron whose expert fires only in
    the source writes what it wrote there, and one whose expert fires only here is silenced.
    """

    source: Fact
    _: KW_ONLY
    at: At = "answer"

    def __post_init__(self) -> None:
        if not isinstance(self.source, Fact):
            raise ValueError(f"source must be one Fact, not a {type(self.source).__name__}.")
        super().__post_init__()

    def steps(self, model: Model) -> Steps:
        site, changes = SITES[self.units.kind], self._changer(model)
        donors = {
            prompt.wording: (prompt, activations)
            for batch in batches(model, encode(model, self.source))
            for prompt, activations in zip(batch.prompts, read_site(batch, "all", site), strict=True)
        }

        def patched(passage: Passage) -> list[Change]:
            donor, activations = donors.get(getattr(passage, "wording", 0)) or donors[min(donors)]
            if not passage.positions(self.at):
                return []
            if not passage.answer:
                raise ValueError("A Patch aligns two prompts by their answers, and ordinary text has none.")
            return changes(passage, 0.0, activations[:, matching(passage, donor, self.at)])

        return patched
