"""The two runs that tracing compares: a prompt as it is, and with its subject corrupted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import Batch, batches
from ffnmem.engine.reading import States, by_site, every_layer
from ffnmem.engine.sides import totals
from ffnmem.engine.variants import Variant
from ffnmem.model.alignment import align
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Prompt
from ffnmem.tracing.corruption import Corrupt


@dataclass(frozen=True, eq=False)
class Recording:
    """One unchanged run: the answer's log-probability, some sites' values, and its gradient in them."""

    prompt: Prompt
    logprob: float
    values: States
    gradients: States


@dataclass(frozen=True, eq=False)
class Pair:
    """`places[p]` is the corrupted run's position that plays the role of the clean run's position `p`."""

    clean: Recording
    corrupted: Recording
    places: list[int]

    def shared_start(self) -> int:
        """How many positions the two inputs have in common before they first differ."""
        clean, corrupted = self.clean.prompt, self.corrupted.prompt
        start = clean.subject[0]
        return next((p for p in range(start) if clean.ids[p] != corrupted.ids[p]), start)

    def sources(self, positions: Sequence[int]) -> dict[int, int]:
        """For each corrupted position, the one of these clean positions that restores it."""
        return {self.places[position]: position for position in positions}

    def first_order(self, site: Site) -> Float[Tensor, "layer position unit"]:
        """(clean − corrupted) × gradient, by clean position: each unit's estimated effect in nats."""
        gap = self.clean.values[site] - self.corrupted.values[site][:, self.places]
        return gap * self.corrupted.gradients[site][:, self.places]


def paired(
    model: Model,
    prompts: Sequence[Prompt],
    corrupt: Corrupt,
    clean_sites: Sequence[Site],
    corrupted_sites: Sequence[Site],
    *,
    gradient: bool = False,
) -> Iterator[tuple[Batch[Prompt], list[Pair]]]:
    """Batches of corrupted prompts, each paired with its clean run. One batch at a time is in memory."""
    for clean_batch in batches(model, prompts):
        cleans = _record(clean_batch, clean_sites, gradient=False)
        origins: dict[Prompt, Recording] = {}
        for batch in batches(model, _corrupted(cleans, corrupt, origins)):
            runs = [
                (origins.pop(run.prompt), run)
                for run in _record(batch, corrupted_sites, gradient, keep=not gradient)
            ]
            yield batch, [Pair(clean, run, align(clean.prompt, run.prompt)) for clean, run in runs]


def effects(
    prompt: Prompt, logprobs: Float[ndarray, "side sample column"]
) -> dict[str, Float[ndarray, " state"]]:
    """A table's columns, from rows that hold the clean, the corrupted and each restored log-probability.

    With a rival answer, both effects are the rise of the margin.
    """
    logprob, margin = totals(prompt, logprobs)
    probs, count = np.exp(logprob), logprob.shape[1] - 2
    levels = (
        {"effect": probs, "log_effect": logprob}
        if margin is None
        else {"effect": margin, "log_effect": margin}
    )
    columns = {"prob": probs[:, 2:].mean(0)} | {n: (x[:, 2:] - x[:, 1:2]).mean(0) for n, x in levels.items()}
    columns |= {
        "prob_clean": np.full(count, probs[0, 0]),
        "prob_corrupted": np.full(count, probs[:, 1].mean()),
    }
    if margin is not None:
        columns |= {"margin": margin[:, 2:].mean(0), "margin_clean": np.full(count, margin[0, 0])}
        columns["margin_corrupted"] = np.full(count, margin[:, 1].mean())
    return columns


def separate_sides(prompt: Prompt) -> list[Prompt]:
    """A prompt each for the answer, its aliases and its rival, since each has its own clean states."""
    plain = replace(prompt.fact.with_answer(prompt.fact.answer), id=str(prompt.fact.id))
    return [replace(prompt, fact=plain), *prompt.others] if prompt.others else [prompt]


def _corrupted(
    cleans: list[Recording], corrupt: Corrupt, origins: dict[Prompt, Recording]
) -> Iterator[Prompt]:
    for clean in cleans:
        for prompt in corrupt(clean.prompt):
            origins[prompt] = clean
            yield prompt


def _record(
    batch: Batch[Prompt], sites: Sequence[Site], gradient: bool, keep: bool = False
) -> list[Recording]:
    gather = partial(by_site, batch.model, sites)
    variants = [Variant(p, reads=every_layer(batch.model, range(len(p)), *sites)) for p in batch.prompts]
    return [
        Recording(prompt, run.logprob, gather(run.values), gather(run.gradients) if gradient else {})
        for prompt, run in zip(batch.prompts, batch.run(variants, gradient=gradient, keep=keep), strict=True)
    ]
