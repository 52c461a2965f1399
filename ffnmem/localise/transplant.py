"""The search for neurons at the subject that carry a fact into other subjects' prompts.

A neuron's first score is (its activation in the fact's prompt − that in the peer's) × the gradient of the
answer's log-probability. As in integrated gradients, the product is averaged over points between the two
prompts' activations. Each later round transplants the best neurons so far, computes the same product under
that transplant, and adds it to the scores.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.localise.erasure import Choice
from ffnmem.localise.swaps import Bench, Swap

Scores = Float[Tensor, "layer neuron"]

# How far from the peer's activations the gradient is taken. Near the source the answer no longer changes.
_POINTS = (0.05, 0.15, 0.3, 0.6)
_ROUNDS, _SPARING_ROUNDS, _SWAPS_A_ROUND = 2, 4, 5
# `_NAME_WEIGHT` weighs harm to the peer's name against gain for the answer in the first scores. `_STEP` is
# the step size of each later round, which is scaled by how far the prompts fall short of `_WANTED`.
_NAME_WEIGHT, _STEP = 1.3, 1.5
# The probabilities that the rounds aim for, as multiples of the answer's and the name's unchanged
# probabilities. The name's target is above 1, so the search protects the name even before its probability has
# fallen.
_WANTED = {"answer": 0.9, "name": 1.6}


def first_scores(bench: Bench, *, margin: bool = False) -> dict[Swap, Scores]:
    """Each swap's scores at one of the points, which the swaps take in turn."""
    trials = [(swap, bench.blend(swap, point)) for swap, point in zip(bench.swaps, cycle(_POINTS))]
    return {
        swap: effect for swap, (_, effect) in zip(bench.swaps, bench.effects(trials, margin), strict=True)
    }


def carriers(
    bench: Bench, first: dict[Swap, Scores], groups: Sequence[Sequence[Swap]], k: int
) -> list[Scores]:
    """Scores for each group of swaps, chosen on that group alone. The groups share their passes."""
    scores = [2 * _scaled([first[swap] for swap in group], k) for group in groups]
    turns = [cycle(group) for group in groups]
    for _ in range(_ROUNDS):
        chosen = [Choice.best(own, k).units for own in scores]
        trials = [
            (s, bench.transplant(s, u))
            for u, own in zip(chosen, turns, strict=True)
            for s in islice(own, _SWAPS_A_ROUND)
        ]
        found = (effect for _, effect in bench.effects(trials, margin=False))
        scores = [own + _scaled(list(islice(found, _SWAPS_A_ROUND)), k) for own in scores]
    return scores


def sparing_the_name(bench: Bench, first: dict[Swap, Scores], names: Bench, k: int) -> Scores:
    """Scores whose best `k` neurons move the answer of the swaps in `first`, and leave the peer's own name.

    Each prompt's update is weighted by how far the prompt falls short of `_WANTED`, so a prompt that has
    reached its target adds nothing.
    """
    size = _size(torch.stack(list(first.values())).mean(0), k)
    # Where the neurons barely touch the name, their scores for it are noise and must not be scaled up.
    harms = _scaled(list(first_scores(names, margin=True).values()), k, least=0.3 * size)
    scores = _scaled(list(first.values()), k) - _NAME_WEIGHT * harms
    turns: dict[str, tuple[Bench, Iterator[Swap]]] = {
        "answer": (bench, cycle(first)),
        "name": (names, cycle(names.swaps)),
    }
    for _ in range(_SPARING_ROUNDS):
        units = Choice.best(scores, k).units
        for readout, (own, waiting) in turns.items():
            swaps = list(islice(waiting, _SWAPS_A_ROUND))
            found = own.effects([(swap, own.transplant(swap, units)) for swap in swaps], margin=False)
            aims = [own.clean[swap.own if readout == "name" else swap.source].logprob for swap in swaps]
            reached = np.exp(np.minimum([outcome.logprob for outcome, _ in found] - np.array(aims), 1))
            short = (1 - reached / _WANTED[readout]).clip(0).tolist()
            effects = [weight * effect for weight, (_, effect) in zip(short, found, strict=True)]
            scores = scores + _STEP * float(np.mean(short)) * _scaled(effects, k, least=0.01 * size)
    return scores


def _scaled(effects: Sequence[Scores], k: int, least: float = 0.0) -> Scores:
    """The mean effect in units of its own `_size`, or of `least` if that is larger."""
    mean = torch.stack(list(effects)).mean(0)
    return mean / max(_size(mean, k), least, 1e-30)


def _size(scores: Scores, k: int) -> float:
    return float(scores.abs().flatten().topk(min(k, scores.numel())).values.mean())
