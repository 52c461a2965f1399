"""The selector of fact-specific neurons: a greedy search that is held back by controls.

Each round takes the units whose estimated part in the fact most exceeds a penalty for their part in the
controls. The controls are then run with those units zeroed. If they moved, the round is undone and the
penalty doubles; if not, the penalty eases and the fact's gradient is retaken.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import run
from ffnmem.localise.controls import Controls
from ffnmem.localise.gates import NO_UNITS, CleanGates, Gates, gates, zeroing
from ffnmem.model.prompts import Prompt

# A unit's gain: its part at the subject, this share of its part elsewhere, less its spread over wordings.
ELSEWHERE, SPREAD = 0.5, 0.2
# Its penalty: for a steady part in one kind of control, any part in any, and a part in the same answer.
STEADY, ANY, SAME_ANSWER = 0.5, 0.7, 1.2
# Below 1 and never raised, so that where a fact has no units of its own, the subject's are still found.
SAME_SUBJECT = 0.7
CHECKED = {"same_answer": 6, "same_relation": 4, "other_subject": 4}
MOVED, STILL, EASING, LEAST_WEIGHT, MOST_UNDONE = 0.1, 0.04, 0.85, 0.7, 4
# Controls that the model barely knows count as if they had this probability, or their noise would decide.
LEAST_PROB = 0.2
# The search ends once this share of the probability is left, or no gain is this share of the mean so far.
ERASED, NEGLIGIBLE = 0.02, 0.05


@dataclass(frozen=True)
class Target:
    """The wordings to erase, and the controls to spare."""

    wordings: Sequence[Prompt]
    controls: Controls


@dataclass(frozen=True)
class Choice:
    """Units in the order in which they were chosen."""

    units: Int[ndarray, "chosen 2"]
    scores: Float[ndarray, " chosen"]


def specific(clean: CleanGates, targets: Sequence[Target], k: int) -> list[Choice]:
    """At most `k` units for each target. A score is the unit's gain in log-odds when it was chosen."""
    model, site = clean.model, clean.site
    known = clean.of([p for t in targets for prompts in (t.wordings, *t.controls.values()) for p in prompts])
    searches = active = [_Search(target, known, k) for target in targets]
    while active := [search for search in active if search.propose()]:
        checks = [zeroing(p, s.trial.units, site) for s in active for prompts in s.checked for p in prompts]
        probs = (outcome.prob for outcome in run(model, checks))
        kept = [s for s in active if s.settle([[next(probs) for _ in prompts] for prompts in s.checked])]
        growing = [search for search in kept if len(search.choice.units) < k]
        retaken = gates(model, [(p, s.choice.units) for s in growing for p in s.wordings], site)
        for search in growing:
            search.update([next(retaken) for _ in search.wordings])
    return [search.result() for search in searches]


class _Search:
    def __init__(self, target: Target, clean: dict[Prompt, Gates], k: int) -> None:
        self.wordings, self.k = target.wordings, k
        self.choice = self.trial = Choice(NO_UNITS, np.zeros(0))
        self.checked = [target.controls[kind][:n] for kind, n in CHECKED.items() if kind in target.controls]
        self._before = [sum(clean[p].prob for p in prompts) for prompts in self.checked]
        self._whole = sum(clean[p].prob for p in self.wordings)
        self._weight, self._undone = 1.0, 0
        self.update([clean[p] for p in self.wordings])

        parts = {kind: torch.stack([clean[p].everywhere for p in ps]) for kind, ps in target.controls.items()}
        nothing = torch.zeros_like(self._gain)[None]
        self._subject_penalty = SAME_SUBJECT * parts.pop("same_subject", nothing).clamp(min=0).mean(0)
        steady = torch.cat([nothing, *(part.mean(0, keepdim=True) for part in parts.values())]).amax(0)
        answer = parts.get("same_answer", parts.get("bare_answer", nothing)).clamp(min=0)
        everything = torch.cat([*parts.values()] or [nothing])
        self._penalty = (
            STEADY * steady + ANY * _root_mean_square(everything) + SAME_ANSWER * _root_mean_square(answer)
        )

    def update(self, own: list[Gates]) -> None:
        parts = torch.stack([torch.lerp(g.at_subject, g.everywhere, ELSEWHERE) for g in own])
        self._gain = parts.mean(0) - (SPREAD * parts.std(0) if len(own) > 1 else 0)
        self._erased = sum(g.prob for g in own) <= ERASED * self._whole

    def propose(self) -> bool:
        """Put the next few units on trial, or return False if the search is over."""
        count = len(self.choice.units)
        if count >= self.k or self._erased or self._undone >= MOST_UNDONE:
            return False
        self.trial = self._extended(min(max(4, count // 3), self.k - count), worthwhile=True)
        return len(self.trial.units) > count

    def settle(self, probs: list[list[float]]) -> bool:
        """Keep the trial unless it moved the controls."""
        pairs = zip(probs, self._before, strict=True)
        moves = (abs(sum(after) - before) / max(before, LEAST_PROB * len(after)) for after, before in pairs)
        moved = max(moves, default=0.0)
        if moved > MOVED:
            self._weight, self._undone = 2 * self._weight, self._undone + 1
            return False
        if moved < STILL:
            self._weight = max(EASING * self._weight, LEAST_WEIGHT)
        self.choice = self.trial
        return True

    def result(self) -> Choice:
        """Every fact gets a unit, so that the table can go to `ablate`."""
        return self.choice if len(self.choice.units) else self._extended(1, worthwhile=False)

    def _extended(self, count: int, *, worthwhile: bool) -> Choice:
        merit = self._gain - self._weight * self._penalty - self._subject_penalty
        merit[tuple(torch.from_numpy(self.choice.units.T))] = -torch.inf
        best = torch.unravel_index(merit.flatten().topk(min(count, merit.numel())).indices, merit.shape)
        usual = self.choice.scores.mean() if len(self.choice.scores) else self._gain[best].max()
        keep = (merit[best] > 0) & (self._gain[best] > NEGLIGIBLE * usual) if worthwhile else slice(None)
        units, scores = torch.stack(best, 1)[keep].numpy(), self._gain[best][keep].numpy()
        return Choice(
            np.concatenate([self.choice.units, units]), np.concatenate([self.choice.scores, scores])
        )


def _root_mean_square(parts: Float[Tensor, "prompt layer unit"]) -> Float[Tensor, "layer unit"]:
    return parts.square().mean(0).sqrt()
