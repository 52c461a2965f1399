"""A greedy search for neurons that erase one fact and spare its controls.

A unit's part in a prompt is its estimated contribution to the answer's log-odds (see `gates.py`). Its gain is
its mean part in the fact's wordings, and its penalty is a weighted sum of its parts in the controls.

Each round adds the units whose gain most exceeds their penalty. Some controls are then run with all the
chosen units zeroed. If their probabilities change too much, the round is undone and the penalty's weight
doubles. Otherwise the round is kept, the weight may fall, and the gains are estimated again with the chosen
units zeroed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import run
from ffnmem.localise.controls import Controls
from ffnmem.localise.gates import NO_UNITS, CleanGates, Gates, gates, zeroing
from ffnmem.model.network import Site
from ffnmem.model.prompts import Prompt
from ffnmem.units import Pairs


@dataclass(frozen=True)
class Settings:
    """The search's constants. They were tuned on ParaRel and bundled facts that no report tests."""

    elsewhere: float = 0.5
    """The share of a unit's part outside the subject's tokens that counts towards its gain."""
    spread: float = 0.2
    """The gain is lowered by this many of its standard deviations over the wordings."""
    steady: float = 0.5
    """The weight, in the penalty, of a unit's largest mean part in any one kind of control."""
    any_control: float = 0.7
    """The weight of its root mean square part in all the controls."""
    same_answer: float = 1.2
    """The weight of its part in facts with the same answer."""
    same_subject: float = 0.25
    """The weight of a unit's part in the subject's other facts. Below 1, so such units can be chosen too."""
    growth: float = 2.0
    """A round multiplies the number of units by at most this."""
    checked: int = 3
    """The controls with the same answer, and those with the same relation, that check each round."""
    moved: float = 0.3
    """A round is undone if it changes either kind's probability by more than this share."""
    easing: float = 0.85
    """The penalty's weight is multiplied by this if a round changes the controls by under half of `moved`."""
    least_weight: float = 0.5
    most_undone: int = 3
    erased: float = 0.001
    """The search ends once this share of the wordings' probability is left."""
    negligible: float = 0.05
    """It also ends once no unit has this share of the mean gain so far."""


SETTINGS = Settings()
# Controls that the model barely knows count as if they had this probability, or their noise would decide.
_LEAST_PROB = 0.1


@dataclass(frozen=True)
class Target:
    """The wordings to erase, the controls to spare, and the site whose units are searched."""

    wordings: Sequence[Prompt]
    controls: Controls
    site: Site = "neurons"


@dataclass(frozen=True)
class Choice:
    """Units in the order in which they were chosen."""

    units: Pairs
    scores: Float[ndarray, " chosen"]

    @classmethod
    def best(cls, scores: Float[Tensor, "layer unit"], k: int) -> "Choice":
        values, chosen = scores.flatten().topk(min(k, scores.numel()))
        return cls(torch.stack(torch.unravel_index(chosen, scores.shape), 1).numpy(), values.double().numpy())


def specific(clean: CleanGates, targets: Sequence[Target], k: int) -> list[Choice]:
    """At most `k` units for each target. A score is the unit's gain in log-odds when it was chosen."""
    model = clean.model
    known = clean.of([p for t in targets for prompts in (t.wordings, *t.controls.values()) for p in prompts])
    searches = active = [_Search(target, known, k) for target in targets]
    while active := [search for search in active if search.propose()]:
        checks = [zeroing(p, s.trial.units, s.site) for s in active for prompts in s.checked for p in prompts]
        probs = (outcome.prob for outcome in run(model, checks))
        kept = [s for s in active if s.settle([[next(probs) for _ in prompts] for prompts in s.checked])]
        growing = [search for search in kept if len(search.choice.units) < k]
        retaken = iter(gates(model, [(p, s.choice.units, s.site) for s in growing for p in s.wordings]))
        for search in growing:
            search.update([next(retaken) for _ in search.wordings])
    return [search.result() for search in searches]


class _Search:
    def __init__(self, target: Target, clean: dict[Prompt, Gates], k: int) -> None:
        self.wordings, self.site, self.k = target.wordings, target.site, k
        self.choice = self.trial = Choice(NO_UNITS, np.zeros(0))
        kinds = target.controls.keys() & {"same_answer", "same_relation", "other_subject", "unrelated"}
        self.checked = [target.controls[kind][: SETTINGS.checked] for kind in sorted(kinds)]
        self._before = [sum(clean[p].prob for p in prompts) for prompts in self.checked]
        self._whole = sum(clean[p].prob for p in self.wordings)
        self._weight, self._undone = 1.0, 0
        # Outside the subject's tokens, many neurons promote the answer whatever the fact. Only controls with
        # the same answer reveal such neurons, so those positions count only if there are enough such
        # controls.
        warned = len({prompt.fact.id for prompt in target.controls.get("same_answer", ())}) >= 3
        self._elsewhere = SETTINGS.elsewhere if warned else 0.0
        self.update([clean[p] for p in self.wordings])

        parts = {
            kind: torch.stack([clean[p].everywhere[self.site] for p in ps])
            for kind, ps in target.controls.items()
        }
        nothing = torch.zeros_like(self._gain)[None]
        self._subject_penalty = SETTINGS.same_subject * parts.pop("same_subject", nothing).clamp(min=0).mean(
            0
        )
        steady = torch.cat([nothing, *(part.mean(0, keepdim=True) for part in parts.values())]).amax(0)
        answer = torch.cat(
            [parts[kind] for kind in ("same_answer", "bare_answer") if kind in parts] or [nothing]
        ).clamp(min=0)
        self._penalty = (
            SETTINGS.steady * steady
            + SETTINGS.any_control * _root_mean_square(torch.cat([*parts.values()] or [nothing]))
            + SETTINGS.same_answer * _root_mean_square(answer)
        )

    def update(self, own: list[Gates]) -> None:
        parts = torch.stack(
            [g.at_subject[self.site].lerp(g.everywhere[self.site], self._elsewhere) for g in own]
        )
        self._gain = parts.mean(0) - (SETTINGS.spread * parts.std(0) if len(own) > 1 else 0)
        self._erased = sum(g.prob for g in own) <= SETTINGS.erased * self._whole

    def propose(self) -> bool:
        """Put the next few units on trial, or return False if the search is over."""
        count = len(self.choice.units)
        if count >= self.k or self._erased or self._undone >= SETTINGS.most_undone:
            return False
        more = max(4, self.k // 8, int(count * (SETTINGS.growth - 1)))
        self.trial = self._extended(min(more, self.k - count), worthwhile=True)
        return len(self.trial.units) > count

    def settle(self, probs: list[list[float]]) -> bool:
        """Keep the trial unless it moved the controls."""
        pairs = zip(probs, self._before, strict=True)
        moves = (abs(sum(after) - before) / max(before, _LEAST_PROB * len(after)) for after, before in pairs)
        moved = max(moves, default=0.0)
        if moved > SETTINGS.moved:
            self._weight, self._undone = 2 * self._weight, self._undone + 1
            return False
        if moved < SETTINGS.moved / 2:
            self._weight = max(SETTINGS.easing * self._weight, SETTINGS.least_weight)
        self.choice = self.trial
        return True

    def result(self) -> Choice:
        """Every fact gets a unit, so that the table can go to `ablate`."""
        return self.choice if len(self.choice.units) else self._extended(1, worthwhile=False)

    def _extended(self, count: int, *, worthwhile: bool) -> Choice:
        merit = self._gain - self._weight * self._penalty - self._subject_penalty
        merit[tuple(torch.from_numpy(self.choice.units.T))] = -torch.inf
        best = Choice.best(merit, count)
        gains = self._gain.numpy()[tuple(best.units.T)]
        usual = self.choice.scores.mean() if len(self.choice.scores) else gains.max()
        keep = (best.scores > 0) & (gains > SETTINGS.negligible * usual) if worthwhile else slice(None)
        return Choice(np.r_[self.choice.units, best.units[keep]], np.r_[self.choice.scores, gains[keep]])


def _root_mean_square(parts: Float[Tensor, "prompt layer unit"]) -> Float[Tensor, "layer unit"]:
    return parts.square().mean(0).sqrt()
