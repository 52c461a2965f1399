"""A prompt with aliases or a rival answer is run once for each answer, and the outcomes are combined.

These inputs are the prompt's sides: first the prompt with its own answer, then one for each alias, and last,
if the prompt is `contested`, one for the rival answer.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.variants import Outcome, Variant
from ffnmem.model.alignment import counterparts
from ffnmem.model.prompts import Passage


def carried(own: Passage, other: Passage, positions: Sequence[int]) -> tuple[list[int], list[int]]:
    """Map `positions` of the side `own` to the side `other`, whose answer may have another length.

    Returns two parallel lists: indices into `positions`, and the corresponding positions of `other`.
    """
    row = {position: n for n, position in enumerate(positions)}
    found = {p: row[like] for p, like in enumerate(counterparts(own, other)) if like in row}
    return list(found.values()), list(found)


def other_variants(variant: Variant) -> Sequence[Variant]:
    def on(other: Passage) -> Variant:
        def carry(positions: Sequence[int]) -> tuple[list[int], list[int]]:
            return carried(variant.prompt, other, positions)

        changes = [change.moved(*carry(change.positions)) for change in variant.changes]
        reads = [replace(read, positions=carry(read.positions)[1]) for read in variant.reads]
        cuts = [
            replace(c, positions=carry(c.positions)[1], sources=carry(c.sources)[1]) for c in variant.cuts
        ]
        return Variant(other, changes, reads, cuts, variant.objective)

    return variant.others or [on(other) for other in variant.prompt.others]


def totals(prompt: Passage, logprobs: Float[ndarray, "side *more"]) -> tuple[ndarray, ndarray | None]:
    """The log-probability of the answer with its aliases, and its margin over the rival if there is one."""
    logprob = np.logaddexp.reduce(logprobs[: len(logprobs) - prompt.contested])
    return logprob, logprob - logprobs[-1] if prompt.contested else None


def combined(variant: Variant, outcomes: Sequence[Outcome]) -> Outcome:
    """One outcome from those of all the prompt's sides. Its values are the first side's."""
    prompt, own, answers = variant.prompt, outcomes[0], outcomes[: len(outcomes) - variant.prompt.contested]
    logprob, margin = totals(prompt, np.array([outcome.logprob for outcome in outcomes]))
    weights = [float(np.exp(outcome.logprob - logprob)) for outcome in answers] + [-1.0] * prompt.contested

    def summed(by_side: list[list[Tensor]]) -> list[Tensor]:
        sums = [torch.zeros_like(tensor) for tensor in by_side[0]]
        for side, weight, tensors in zip(prompt.sides, weights, by_side, strict=True):
            for total, read, tensor in zip(sums, variant.reads, tensors, strict=False):
                rows = torch.tensor(carried(prompt, side, read.positions)[0], dtype=torch.long)
                total.index_add_(0, rows.to(total.device), tensor, alpha=weight)
        return sums

    if own.gradients:
        own.summed_products, own.gradients = (
            summed([getattr(outcome, name) for outcome in outcomes]) for name in ("products", "gradients")
        )
    best = min(answers, key=lambda outcome: outcome.rank)
    own.logprob, own.margin = float(logprob), None if margin is None else float(margin)
    own.rank, own.prediction = best.rank, best.prediction
    return own
