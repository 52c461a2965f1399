"""Zero the neurons that erase a fact, and measure held-out wordings and controls.

The controls show whether the neurons are specific to the fact, or also serve its subject, relation or answer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy import ndarray

from ffnmem.engine.batches import Batch, run
from ffnmem.engine.reading import every_layer, read_site
from ffnmem.engine.variants import Variant, change_units
from ffnmem.facts.fact import Fact
from ffnmem.localise.chance import matched_random
from ffnmem.localise.controls import Pool
from ffnmem.localise.erasure import Choice, Target
from ffnmem.localise.folds import Evidence, Part
from ffnmem.localise.gates import near_subject, zeroing
from ffnmem.localise.locating import Selector, chosen_by, for_choosing
from ffnmem.localise.swaps import fact_swaps
from ffnmem.model.alignment import matching
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.places import At
from ffnmem.model.prompts import Passage, Prompt, encode_fact
from ffnmem.splitting import seed_for
from ffnmem.units import Pairs

# The sizes at which the curve of erasure is measured, beside the search's own limit.
_SIZES = (5, 20, 60)
_CHOOSING_WORDINGS, _PATCHED_PEERS, _RIVAL_CONTROLS = 3, 2, 2
# The remaining random sets are skipped if each of the first `_FIRST_SAMPLES` sets leaves the answer's
# log-probability over `_CLEAR_LEAD` nats higher than the located neurons do.
_FIRST_SAMPLES, _CLEAR_LEAD = 19, 1.0


@dataclass(frozen=True)
class Trial:
    """One run with some units changed. `choice` and `test` are as in `Verdict.effects`.

    `sample` numbers a random set. If `k` is above 0, the run is the point of the erasure curve for `k`
    neurons.
    """

    choice: str
    test: str
    variant: Variant
    split: int = 0
    sample: int = 0
    k: int = 0


@dataclass(frozen=True)
class Erasure:
    """The settings of the erasure test, which all facts share.

    `baselines` names the extra searches to run: "null" for a wrong answer, and "rival" for attention's
    channels.
    """

    pool: Pool
    choose: Selector
    k: int
    samples: int
    baselines: tuple[str, ...]

    def test(self, evidence: Evidence, texts: Sequence[Passage]) -> tuple[Choice, pd.DataFrame]:
        """The first split's neurons, and a row of effects for each trial."""
        targets = [self._target(choosing) for choosing, _ in evidence.folds]
        judging, wrong = evidence.folds[0][1], "null" in self.baselines and self._wrong_answer(evidence)
        extra = {"rival": replace(targets[0], site="channels")} if "rival" in self.baselines else {}
        if wrong:
            extra["null"] = replace(targets[0], wordings=self._asking(targets[0].wordings, wrong))
        found = chosen_by(self.choose, self.pool, [*targets, *extra.values()], self.k)
        chosen, unseen = (
            dict(zip(extra, found[len(targets) :], strict=True)),
            {evidence.unseen: judging.wordings},
        )
        trials = list(self._judged(evidence, [choice.units for choice in found]))
        trials += _zeroed("located", found[0].units, {"text": texts})
        trials += _patches(self.pool, judging, found[0].units)
        if wrong:
            wrongly = {"wrong_answer": self._asking(judging.wordings, wrong)}
            trials += _zeroed("null", chosen["null"].units, unseen | wrongly)
        if "rival" in chosen:
            few = {kind: prompts[:_RIVAL_CONTROLS] for kind, prompts in judging.controls.items()}
            trials += _zeroed("rival", chosen["rival"].units, unseen | few, site="channels")
        effects = _effects(self.pool, evidence.fact, [t for t in trials if t.sample <= _FIRST_SAMPLES])
        if (later := [t for t in trials if t.sample > _FIRST_SAMPLES]) and not _clear(
            effects, evidence.unseen
        ):
            effects = pd.concat([effects, _effects(self.pool, evidence.fact, later)], ignore_index=True)
        return found[0], effects

    def _target(self, choosing: Part) -> Target:
        probs = dict(zip(choosing.wordings, self.pool.outcomes(choosing.wordings), strict=True))
        best = sorted(probs, key=lambda prompt: -probs[prompt].prob)[:_CHOOSING_WORDINGS]
        return Target(best, for_choosing(choosing.controls))

    def _wrong_answer(self, evidence: Evidence) -> str | None:
        related = self.pool.related(evidence.fact)
        others = (
            o.answer for o in chain(related["same_relation"], related["unrelated"]) if self.pool.wordings(o)
        )
        return next(chain((peer.answer for peer in evidence.peers), others), None)

    def _asking(self, prompts: Sequence[Prompt], answer: str) -> list[Prompt]:
        return [
            p for prompt in prompts for p in encode_fact(self.pool.model, prompt.alone.with_answer(answer))
        ]

    def _judged(self, evidence: Evidence, chosen: Sequence[Pairs]) -> Iterator[Trial]:
        # Random sets are tried on the likeliest held-out wording alone, which is enough to rank them.
        likeliest = [
            own.wordings[int(np.argmax([outcome.prob for outcome in self.pool.outcomes(own.wordings)]))]
            for _, own in evidence.folds
        ]
        model, distinct = self.pool.model, list(dict.fromkeys(likeliest))
        reads = [Variant(p, reads=every_layer(model, near_subject(model, p), "neurons")) for p in distinct]
        outcomes = Batch(model, distinct).run(reads, head=False)
        sizes = torch.stack([torch.stack(outcome.values).abs().mean(1) for outcome in outcomes]).cpu().numpy()
        for split, first in enumerate(likeliest):
            yield from self._split(evidence, split, chosen[split], first, sizes[distinct.index(first)])

    def _split(
        self,
        evidence: Evidence,
        split: int,
        units: Pairs,
        first: Prompt,
        sizes: Float[ndarray, "layer neuron"],
    ) -> Iterator[Trial]:
        judging, unseen = evidence.folds[split][1], evidence.unseen
        yield from _zeroed("located", units, {unseen: judging.wordings, **judging.controls}, split)
        rng = np.random.default_rng(seed_for(self.pool.seed, evidence.fact.id, "chance", split))
        numbers = range(1, self.samples + 1)[split :: len(evidence.folds)]
        random = matched_random(sizes, units, len(numbers), rng)
        for number, own in zip(numbers, random, strict=True):
            yield Trial("random", unseen, zeroing(first, own), split, number)
        for k in [*(size for size in _SIZES if size < self.k), self.k]:
            yield from (Trial("located", unseen, zeroing(p, units[:k]), split, k=k) for p in judging.wordings)
            yield Trial("random", unseen, zeroing(first, random[0][:k]), split, k=k)


def _clear(effects: pd.DataFrame, test: str) -> bool:
    """Whether the located sets beat every random one by so much that more of those would change nothing."""
    rows = effects[(effects["test"] == test) & (effects["k"] == 0)]
    random, located = (rows[rows["choice"] == choice] for choice in ("random", "located"))
    paired = random.merge(located, on=["split", "prompt"])
    return bool((paired["logprob_after_x"] > paired["logprob_after_y"] + _CLEAR_LEAD).all())


def _zeroed(
    choice: str, units: Pairs, tests: Mapping[str, Sequence[Passage]], split: int = 0, site: Site = "neurons"
) -> list[Trial]:
    return [Trial(choice, test, zeroing(p, units, site), split) for test, own in tests.items() for p in own]


def _patches(pool: Pool, judging: Part, units: Pairs) -> Iterator[Trial]:
    """Do the erasing neurons carry the answer to other subjects, and leave those subjects' other facts?"""
    model: Model = pool.model
    if not (swaps := fact_swaps(model, judging.wordings[:1], judging.peers, _PATCHED_PEERS)):
        return
    donor = swaps[0].source
    activations = read_site(Batch(model, [donor]), "all")[0]

    def patched(test: str, prompt: Prompt, at: At) -> Trial:
        shift = activations[:, matching(prompt, donor, at)]
        return Trial("located", test, Variant(prompt, change_units(units, prompt.positions(at), shift=shift)))

    for swap in swaps:
        yield patched("patch_subject", swap.base, "subject")
        yield patched("patch_answer", swap.base, "answer")
        about = (p for other in pool.related(swap.own.fact)["same_subject"] for p in pool.wordings(other)[:1])
        yield from (patched("patch_other_facts", p, "subject") for p in islice(about, 2) if p.subject)


def _effects(pool: Pool, fact: Fact, trials: Sequence[Trial]) -> pd.DataFrame:
    """A text's log-probability is its mean per token. Trials that are the same run are computed once."""
    keys = [
        (
            t.variant.prompt,
            t.test.startswith("patch") and t.test,
            *((c.site, c.layer, bytes(np.asarray(c.units))) for c in t.variant.changes),
        )
        for t in trials
    ]
    distinct = {key: trial.variant for key, trial in zip(keys, trials, strict=True)}
    changed = dict(zip(distinct, run(pool.model, list(distinct.values()), ranks=True), strict=True))
    rows = []
    for trial, key, before in zip(
        trials, keys, pool.outcomes([t.variant.prompt for t in trials]), strict=True
    ):
        passage, after = trial.variant.prompt, changed[key]
        about = {name: getattr(trial, name) for name in ("choice", "test", "split", "sample", "k")}
        row = {"fact": str(fact.id), **about, "control": "", "prompt": "", "answer": ""}
        differs, tokens = np.not_equal(before.prediction, after.prediction), len(passage.answer)
        if isinstance(passage, Prompt):
            row |= {"control": str(passage.fact.id), "prompt": passage.text, "answer": passage.fact.answer}
            differs, tokens = differs.any(), 1
        for when, outcome in (("before", before), ("after", after)):
            row |= {
                f"prob_{when}": np.exp(outcome.logprob / tokens),
                f"logprob_{when}": outcome.logprob / tokens,
            }
            row[f"rank_{when}"] = outcome.rank if isinstance(passage, Prompt) else np.nan
        rows.append(row | {"changed": float(differs.mean())})
    return pd.DataFrame(rows)
