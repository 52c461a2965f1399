"""Gradients in gates: one gate a unit, shared by all of a prompt's positions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import batches
from ffnmem.engine.memory import room_for
from ffnmem.engine.reading import by_site, every_layer
from ffnmem.engine.variants import SITES, Variant, change_units
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage, Prompt
from ffnmem.units import Pairs

NO_UNITS = np.zeros((0, 2), dtype=np.int64)
# The log-odds of a near-certain answer are mostly rounding error.
_LEAST_DOUBT = 0.02


@dataclass(frozen=True)
class Gates:
    """Each unit's estimated part in the answer's log-odds, from all positions and from the subject's alone.

    Log-odds, because the log-probability of a sure answer barely moves until much of its support is gone.
    """

    prob: float
    everywhere: dict[Site, Float[Tensor, "layer unit"]]
    at_subject: dict[Site, Float[Tensor, "layer unit"]]


def zeroing(prompt: Passage, units: Pairs, site: Site = "neurons") -> Variant:
    return Variant(prompt, change_units(units, range(len(prompt)), site=site))


def gates(model: Model, variants: Sequence[Variant]) -> Iterator[Gates]:
    """The gates of the neurons and of attention's channels, in each variant of a prompt."""
    waiting, sites = iter(variants), list(SITES.values())
    for batch in batches(model, [variant.prompt for variant in variants], "Taking gradients"):
        reading = [
            replace(next(waiting), reads=every_layer(model, range(len(p)), *sites)) for p in batch.prompts
        ]
        for prompt, outcome in zip(batch.prompts, batch.run(reading, gradient=True), strict=True):
            doubt = 1 if prompt.contested else max(-math.expm1(outcome.logprob), _LEAST_DOUBT)
            parts, subject = (
                by_site(model, sites, outcome.products),
                list(prompt.subject or range(len(prompt))),
            )
            sums = (
                {s: x[:, own].sum(1).cpu() / doubt for s, x in parts.items()}
                for own in (slice(None), subject)
            )
            yield Gates(outcome.prob, *sums)


class CleanGates:
    """The gates of unchanged prompts, each computed once for as long as memory allows."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._kept: dict[Prompt, Gates] = {}

    def of(self, prompts: Sequence[Prompt]) -> dict[Prompt, Gates]:
        if len(self._kept) > room_for(self.model, 4 * self.model.n_layers * self.model.n_neurons):
            self._kept = {prompt: self._kept[prompt] for prompt in prompts if prompt in self._kept}
        new = sorted((prompt for prompt in dict.fromkeys(prompts) if prompt not in self._kept), key=len)
        self._kept.update(zip(new, gates(self.model, list(map(Variant, new))), strict=True))
        return {prompt: self._kept[prompt] for prompt in prompts}
