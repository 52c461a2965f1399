"""Estimate each unit's contribution to an answer by the gradient with respect to its gate.

A gate is an imagined multiplier on one unit's activation, equal to 1 and shared by the prompt's positions.
Its gradient is activation × gradient, summed over the positions. It has nothing to do with a gated FFN's
gate.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import Batch, batches
from ffnmem.engine.memory import room_for
from ffnmem.engine.reading import by_site, every_layer
from ffnmem.engine.variants import SITES, Outcome, Variant, change_units
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage, Prompt
from ffnmem.units import Pairs

NO_UNITS = np.zeros((0, 2), dtype=np.int64)
# The log-odds of a near-certain answer are mostly rounding error.
_LEAST_DOUBT = 0.02
_BEFORE_SUBJECT = 6


@dataclass(frozen=True)
class Gates:
    """Each unit's estimated contribution to the answer's log-odds, from all positions and from the subject's.

    Log-odds are used because the log-probability of a near-certain answer barely moves until much of its
    support is gone.
    """

    prob: float
    everywhere: dict[Site, Float[Tensor, "layer unit"]]
    at_subject: dict[Site, Float[Tensor, "layer unit"]]


def zeroing(prompt: Passage, units: Pairs, site: Site = "neurons") -> Variant:
    return Variant(prompt, change_units(units, range(len(prompt)), site=site))


def near_subject(model: Model, prompt: Passage) -> range:
    """The positions that a search considers.

    A causal model's positions long before the subject can't hold a fact about it. Leaving them out lets the
    prompts share that opening.
    """
    return range(0 if model.masked else max(0, min(prompt.subject, default=0) - _BEFORE_SUBJECT), len(prompt))


def gates(model: Model, asked: Sequence[tuple[Prompt, Pairs, Site]]) -> list[Gates]:
    """The gates of the neurons and of attention's channels in each prompt, with some units zeroed."""
    waiting, prompts = iter(asked), [prompt for prompt, *_ in asked]
    return [
        own
        for batch in batches(model, prompts, "Taking gradients", read=partial(near_subject, model))
        for own in _batch_gates(batch, islice(waiting, len(batch.prompts)))
    ]


def _batch_gates(batch: Batch[Prompt], asked: Iterable[tuple[Prompt, Pairs, Site]]) -> list[Gates]:
    """A function of its own, so that a batch's activations are freed before the next one runs."""
    model, sites, variants = batch.model, list(SITES.values()), []
    for prompt, units, site in asked:
        near = near_subject(model, prompt)
        variants.append(
            Variant(prompt, change_units(units, near, site=site), every_layer(model, near, *sites))
        )
    outcomes = batch.run(variants, gradient=True)
    sums = [_sums(model, prompt, outcome) for prompt, outcome in zip(batch.prompts, outcomes, strict=True)]
    on_cpu = {site: torch.stack([own[site] for own in sums]).cpu() for site in sites}
    return [
        Gates(outcome.prob, *({site: x[number, n].clone() for site, x in on_cpu.items()} for n in (0, 1)))
        for number, outcome in enumerate(outcomes)
    ]


def _sums(model: Model, prompt: Prompt, outcome: Outcome) -> dict[Site, Float[Tensor, "2 layer unit"]]:
    """Each unit's part from all the positions that were read, and from the subject's."""
    doubt = 1 if prompt.contested else max(-math.expm1(outcome.logprob), _LEAST_DOUBT)
    near, sums = near_subject(model, prompt), {}
    for site, x in by_site(model, list(SITES.values()), outcome.products).items():
        subject = torch.stack([x[:, position - near.start] for position in prompt.subject or near]).sum(0)
        sums[site] = torch.stack([x.sum(1), subject]) / doubt
    return sums


class CleanGates:
    """The gates of unchanged prompts, each computed once for as long as memory allows."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._kept: dict[Prompt, Gates] = {}

    def of(self, prompts: Sequence[Prompt]) -> dict[Prompt, Gates]:
        if len(self._kept) > room_for(self.model, 10 * self.model.n_layers * self.model.n_neurons):
            self._kept = {prompt: self._kept[prompt] for prompt in prompts if prompt in self._kept}
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._kept]
        self._kept.update(
            zip(new, gates(self.model, [(prompt, NO_UNITS, "neurons") for prompt in new]), strict=True)
        )
        return {prompt: self._kept[prompt] for prompt in prompts}
