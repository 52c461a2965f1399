"""How good are the verdict's searches on held-out prompts, and does its label depend on the seed?

python benchmarks/verdict.py stability [MODEL]
python benchmarks/verdict.py transplant [MODEL]
FFNMEM_DATA=... python benchmarks/verdict.py erasure
"""

import logging
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ffnmem
from ffnmem import Fact, Model
from ffnmem.localise import ownership
from ffnmem.localise.carrying import Carrying
from ffnmem.splitting import seed_for

# The searches were tuned on the bundled facts about these, and on a quarter of ParaRel.
TUNING = ("Germany", "Greece", "Italy", "Spain", "Russia", "Japan", "Thailand", "Munich")
NAMING = {"en": "He wrote the word [X], and she too wrote the word", "zh": "她的密码是[X]。没错，她的密码是"}
# The search has never seen these.
OTHER_NAMING = {"en": "The label says [X]. I repeat, the label says", "zh": "答案是[X]。我再说一遍，答案是"}


def known(model: Model, count: int) -> tuple[list[Fact], list[Fact]]:
    """Some known bundled facts, spread over the relations, and all the bundled ones."""
    bundled = ffnmem.load_facts("bundled", language="zh" if "chinese" in model.name else "en")
    asked = ffnmem.sample(
        [fact for fact in bundled if fact.id.split("/")[1] not in TUNING], 5 * count, seed=1
    )
    ids = set(ffnmem.knows(model, asked, controls=bundled).query("known and not copyable")["fact"])
    return ffnmem.sample([fact for fact in asked if fact.id in ids], count, seed=0), bundled


def some_wordings(fact: Fact, wordings: slice) -> Fact:
    first, *others = (fact.prompt, *fact.paraphrases)[wordings]
    return replace(fact, prompt=first, paraphrases=others)


def stability(name: str = "google-bert/bert-base-chinese") -> None:
    """Eight seeds, each with its own four fifths of the controls. What no label needs is skipped."""
    model, labels = ffnmem.load_model(name), {}
    facts, bundled = known(model, 20)
    for seed in range(8):
        controls = [
            bundled[n] for n in np.random.default_rng(seed).permutation(len(bundled))[: 4 * len(bundled) // 5]
        ]
        with (
            patch.object(Carrying, "search", return_value=None),
            patch.multiple(ownership, _SIZES=(), _patches=lambda *_: ()),
        ):
            verdict = ffnmem.verify(model, facts, controls=controls, seed=seed, baselines=False)
        labels[seed] = verdict.labels.set_index("fact")["label"]
        table = pd.DataFrame(labels)
        split = table.apply(lambda row: len(set(row) - {"undecided"}) > 1, axis=1)
        decided = (table != "undecided").to_numpy().mean()
        print(
            f"{seed + 1} seeds: {split.sum()} of {len(table)} facts have two labels, {decided:.0%} decided",
            flush=True,
        )
    print(table.to_string())


def transplant(name: str = "google-bert/bert-base-chinese") -> None:
    """Two thirds of the wordings and of the other subjects choose, and the rest judge."""
    model, rows = ffnmem.load_model(name), []
    facts, bundled = known(model, 12)
    for fact in facts:
        kin = [f for f in bundled if f.relation == fact.relation and f.answer != fact.answer]
        kin.sort(key=lambda other: seed_for(0, other.id))
        held, wordings = kin[::3][:4], (fact.prompt, *fact.paraphrases)
        choosing = replace(fact, paraphrases=[w for n, w in enumerate(wordings) if n % 3 != 1][1:])
        options = {"method": "transplant", "controls": [other for other in kin if other not in held]}
        plain = ffnmem.locate(model, choosing, k=200, **options)
        sparing = ffnmem.locate(model, choosing, k=1000, spare="name", **options)
        source = some_wordings(fact, slice(1, None, 3))
        bases = [source.with_subject(other.subject) for other in held]
        whole = ffnmem.score(model, source)["prob"].mean()
        row = {"fact": fact.id}
        for column, units in (("200 neurons", plain), ("sparing: answer", sparing)):
            row[column] = ffnmem.patch(model, bases, source, units, at="subject")["prob_after"].mean() / whole
        for column, lines in (("sparing: name", NAMING), ("sparing: name, new prompt", OTHER_NAMING)):
            own, *others = (Fact(lines[fact.language], f.subject, subject=f.subject) for f in (fact, *held))
            names = ffnmem.patch(model, others, own, sparing, at="subject")
            row[column] = names["prob_after"].sum() / names["prob_before"].sum()
        rows.append(row)
    table = pd.DataFrame(rows).set_index("fact")
    summary = {
        "mean": table.mean(),
        "median": table.median(),
        "mean, each at most 1": table.clip(upper=1).mean(),
    }
    print(name, pd.concat([table, pd.DataFrame(summary).T]).round(2).to_string(), sep="\n")


def erasure() -> None:
    """`locate(k=200)` on alternate wordings and half of the controls, judged on the others."""
    model = ffnmem.load_model("google-bert/bert-base-cased")
    asked = ffnmem.load_facts(Path(os.environ["FFNMEM_DATA"], "pararel"), limit=2400)
    correct = ffnmem.score(model, [some_wordings(fact, slice(1)) for fact in asked])["correct"]
    pool = [
        f
        for f, right in zip(asked, correct, strict=True)
        if right and f.answer.lower() not in f.subject.lower()
    ]
    answers = Counter(fact.answer for fact in pool)
    usable = [
        f for f in pool if len(f.prompts) >= 4 and answers[f.answer] > 4 and seed_for(0, "tuning", f.id) % 4
    ]
    facts, choosing, judging = ffnmem.sample(usable, 60, seed=0), pool[::2], pool[1::2]
    neurons = ffnmem.locate(
        model, [some_wordings(f, slice(0, 8, 2)) for f in facts], k=200, controls=choosing
    )
    rows = []
    for fact in facts:
        others = [some_wordings(f, slice(1)) for f in judging if f.subject != fact.subject]
        tests = {
            "unseen wordings": [some_wordings(fact, slice(1, 8, 2))],
            "same relation": [f for f in others if f.relation == fact.relation and f.answer != fact.answer][
                :8
            ],
            "same answer": [f for f in others if f.answer == fact.answer][:8],
        }
        own = neurons.loc[neurons["fact"] == fact.id, ["layer", "neuron"]]
        for test, prompts in tests.items():
            if prompts:
                sums = ffnmem.ablate(model, prompts, own)[["prob_before", "prob_after"]].sum()
                rows.append((fact.id, test, sums["prob_after"] / sums["prob_before"] - 1))
    print(ffnmem.summarise(pd.DataFrame(rows, columns=["fact", "test", "change"]), "change", "test").round(3))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    name, *arguments = sys.argv[1:] or ["transplant"]
    {"stability": stability, "transplant": transplant, "erasure": erasure}[name](*arguments)
