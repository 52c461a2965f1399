"""How many neurons carry a fact to other subjects, and can they do so without carrying the subject's name?

The name-sparing transplant tests the second question. Its neurons are chosen to move the fact's answer to a
peer while the model can still repeat the peer's own name. `swaps.py` defines swaps and transplants.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
import torch

from ffnmem.engine.variants import Variant
from ffnmem.localise.chance import matched_random
from ffnmem.localise.controls import Pool
from ffnmem.localise.erasure import Choice
from ffnmem.localise.folds import Evidence
from ffnmem.localise.routes import Route, few_heads
from ffnmem.localise.swaps import Bench, Swap, fact_swaps, name_swaps
from ffnmem.localise.transplant import carriers, first_scores, sparing_the_name
from ffnmem.model.language_model import Model
from ffnmem.splitting import seed_for
from ffnmem.units import Pairs

SIZES = (5, 20, 60, 200, 600, 2000)
COLUMNS = ["fact", "choice", "readout", "split", "k", "prompt", "prob_source", "prob_before", "prob_after"]
# The number of swaps in each split, and how many of them are used to evaluate that split's neurons.
_SWAPS_A_SPLIT, _JUDGING_A_SPLIT = 5, 3
# For the name-sparing transplant: the name swaps on which its neurons are chosen, and the held-out name swaps
# and fact swaps on which they are evaluated. Fewer held-out swaps give intervals too wide to decide on.
_NAME_SWAPS, _JUDGING_NAMES, _JUDGING_ANSWERS = 9, 24, 24
_RANKING_SWAPS = 3

Row = tuple[str, str, int, Bench, Swap, Pairs]


def sparing_size(model: Model) -> int:
    """The neurons that the name-sparing transplant may use: 1,000, or in a small model 3% of them."""
    return min(1000, max(20, round(0.03 * model.n_layers * model.n_neurons)))


@dataclass(frozen=True)
class Carrying:
    """A fact's swaps by the split that holds them out, and each split's neurons, best first."""

    evidence: Evidence
    bench: Bench
    held_out: list[list[Swap]]
    chosen: list[Choice]
    first: dict[Swap, torch.Tensor]

    @classmethod
    def search(cls, pool: Pool, evidence: Evidence, k: int) -> "Carrying | None":
        """A split's neurons are chosen on the swaps that share no wording or peer with its own."""
        model = pool.model
        held_out = [fact_swaps(model, own.wordings, own.peers, _SWAPS_A_SPLIT) for _, own in evidence.folds]
        swaps = list(chain(*held_out))
        groups = [
            [s for s in swaps if s.source in own.wordings and s not in held]
            for (own, _), held in zip(evidence.folds, held_out, strict=True)
        ]
        if not all(held_out) or not all(groups):
            return None
        bench = Bench(model, swaps, "neurons", screen=pool.screen)
        first = first_scores(bench)
        chosen = [Choice.best(scores, SIZES[-1]) for scores in carriers(bench, first, groups, k)]
        return cls(evidence, bench, held_out, chosen, {swap: first[swap] for swap in groups[0]})

    def test(self, seed: int) -> pd.DataFrame:
        """A row for each transplant into a held-out peer's prompt."""
        rows = [row for split in range(len(self.chosen)) for row in self._curve(split, seed)]
        rows += self._sparing()
        tables = [
            measured([row for row in rows if row[3] is own]) for own in dict.fromkeys(r[3] for r in rows)
        ]
        return pd.concat([*tables, self._routed(seed)], ignore_index=True).assign(
            fact=str(self.evidence.fact.id)
        )[COLUMNS]

    def _routed(self, seed: int) -> pd.DataFrame:
        """Rows for the first split's transplant, with a few heads frozen at their untransplanted values.

        In these rows, `prob_source` is the answer's probability under the transplant with no head frozen.
        """
        model, units = self.bench.model, self.chosen[0].units[: sparing_size(self.bench.model)]
        ranking = Route(self.bench, list(self.first)[:_RANKING_SWAPS], units, gradient=True)
        heads, route = (
            Choice.best(ranking.estimates("head"), few_heads(model)).units,
            Route(self.bench, self.held_out[0], units),
        )
        rows = [
            (
                choice,
                "answer",
                0,
                len(heads),
                swap.base.text,
                route.moved[swap].outcome.prob,
                route.base[swap].outcome.prob,
                held.prob,
            )
            for choice, own in {
                "heads": heads,
                "random_heads": route.random("head", heads, self._rng(seed, "heads")),
            }.items()
            for swap, held in zip(route.swaps, route.holding("head", own), strict=True)
        ]
        return pd.DataFrame(rows, columns=COLUMNS[1:])

    def _rng(self, seed: int, *names: object) -> np.random.Generator:
        return np.random.default_rng(seed_for(seed, self.evidence.fact.id, *names))

    def _curve(self, split: int, seed: int) -> list[Row]:
        units, swaps = self.chosen[split].units, self.held_out[split][:_JUDGING_A_SPLIT]
        sizes = [
            k for k in SIZES if 4 * k <= self.bench.model.n_layers * self.bench.model.n_neurons
        ] or SIZES[:1]
        random = random_neurons(
            self.bench, swaps[0], units[: sizes[-1]], self._rng(seed, "transplant", split)
        )
        rows = [("found", "answer", split, self.bench, swap, units[:k]) for k in sizes for swap in swaps]
        return rows + [("random", "answer", split, self.bench, swaps[0], random[:k]) for k in sizes]

    def _sparing(self) -> list[Row]:
        """Rows for the name-sparing transplant, which is chosen and evaluated in the first split only.

        Both the answer and the name are evaluated on held-out peers.
        """
        model, fact, (choosing, judging) = self.bench.model, self.evidence.fact, self.evidence.folds[0]
        taught, asked = (
            name_swaps(model, fact, choosing.peers, _NAME_SWAPS, slice(None)),
            name_swaps(model, fact, judging.peers, _JUDGING_NAMES, slice(None)),
        )
        if not taught or not asked:
            return []
        k, names = sparing_size(model), Bench(model, asked, "neurons", own=True)
        with self.bench.screen.ranking() if self.bench.screen else nullcontext():
            teaching = Bench(model, taught, "neurons", own=True)
            units = Choice.best(sparing_the_name(self.bench, self.first, teaching, k), k).units
        bench = Bench(model, fact_swaps(model, judging.wordings, judging.peers, _JUDGING_ANSWERS), "neurons")
        rows: list[Row] = [("sparing", "answer", 0, bench, swap, units) for swap in bench.swaps]
        return rows + [("sparing", "name", 0, names, swap, units) for swap in asked]


def random_neurons(bench: Bench, swap: Swap, units: Pairs, rng: np.random.Generator) -> Pairs:
    """Stand-ins for the neurons, from the same layers, which differ as much between the two subjects."""
    gap = bench.donated(swap.base, swap.source, "neurons") - bench.states[swap.base]["neurons"]
    return matched_random(gap.abs().mean(1).cpu().numpy(), units, 1, rng)[0]


def measured(rows: Sequence[Row]) -> pd.DataFrame:
    bench = rows[0][3]
    outcomes = bench.batch.run(Variant(bench.target[s], bench.transplant(s, units)) for *_, s, units in rows)
    listed = [
        (
            choice,
            readout,
            split,
            len(units),
            swap.base.text,
            bench.clean[swap.source].prob,
            bench.clean[bench.target[swap]].prob,
            outcome.prob,
        )
        for (choice, readout, split, _, swap, units), outcome in zip(rows, outcomes, strict=True)
    ]
    return pd.DataFrame(listed, columns=COLUMNS[1:])
