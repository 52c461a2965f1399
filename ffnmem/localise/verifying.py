"""`verify`: is a fact stored in the FFN weights?"""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import pandas as pd

from ffnmem.engine.schedule import keeping_openings
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.localise import carrying, shares
from ffnmem.localise.carrying import Carrying
from ffnmem.localise.controls import pool_of, script_of, settle_controls
from ffnmem.localise.erasure import Choice
from ffnmem.localise.folds import Evidence, gather
from ffnmem.localise.knowing import knowledge
from ffnmem.localise.locating import FACTS_AT_A_TIME, blocks, neuron_table, selector
from ffnmem.localise.ownership import Erasure
from ffnmem.localise.verdict import Verdict
from ffnmem.model.language_model import Model, checked
from ffnmem.model.prompts import Passage, Prompt, excerpts
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.units import for_facts
from ffnmem.validation import check_repeats

_TEXTS, _TEXT_TOKENS = 2, 48
_ERASURES = ["fact", "choice", "split", "k", "prompt", "prob_before", "prob_after"]
_COLUMNS = {
    "shares": shares.COLUMNS,
    "transplants": carrying.COLUMNS,
    "carriers": ["fact", "layer", "neuron", "score"],
    "peers": ["fact", "subject", "answer", "origin"],
}


def few(model: Model) -> int:
    """What counts as few neurons: 0.5% of them, and at least 20."""
    return max(20, model.n_layers * model.n_neurons // 200)


@splits(prepare=settle_controls, fewest=FACTS_AT_A_TIME)
@isolated
def verify(
    model: Model,
    facts: Facts,
    *,
    method: str = "specific",
    k: int | None = None,
    controls: Facts | None = None,
    seed: int = 0,
    samples: int = 39,
    corpus: Corpus | None = None,
    baselines: bool = True,
    **options: Any,
) -> Verdict:
    """Ask of each fact whether it is stored in the FFN weights. `Verdict.answers` lists the questions.

    The tests are cross-validated in three splits. In each, neurons are chosen on two thirds of the fact's
    wordings, peers (other subjects of the same kind) and control facts, and are evaluated on the held-out
    third.

    `method` is the search for neurons that erase the fact, as in `locate`. The search chooses up to `k`
    neurons, by default 0.5% of all, and its p-value comes from up to `samples` matched random sets. Harm to
    ordinary text is measured on the first texts of `corpus`, by default the package's own. A fact's rival
    answer, `against`, is ignored.

    With `baselines`, the search is also run for a wrong answer, and over attention's channels in place of
    neurons. These two results are for comparison, and don't affect the verdict.
    """
    most = few(checked(model))
    k = most if k is None else k
    choose = selector(method, k, seed, options)
    check_repeats("samples", samples, minimum=19)  # fewer can't give p ≤ 0.05
    facts = [
        replace(fact, against=None, id=str(fact.id)) if fact.against else fact
        for fact in dict.fromkeys(as_facts(facts))
    ]
    pool = pool_of(model, facts, controls, seed)
    searched = ("null",) if method == "knowledge_neurons" else ("null", "rival")
    erasure = Erasure(pool, choose, k, samples, searched if baselines else ())
    given = None if corpus is None else _text(model, corpus)
    texts = {script: given or _text(model, bundled_corpus(script)) for script in set(map(script_of, facts))}
    tables: dict[str, list[pd.DataFrame]] = {
        name: [] for name in ("neurons", "effects", "erasures", "known", *_COLUMNS)
    }
    for (prompts,) in blocks(model, facts, "Verifying facts", size=1):
        with keeping_openings(model, prompts):
            evidence = gather(pool, prompts)
            with keeping_openings(model, [*prompts, *evidence.wordings]):
                found = _tested(erasure, evidence, prompts[0], texts[script_of(evidence.fact)])
        for name, table in found.items():
            tables[name].append(table)
    joined = {
        n: pd.concat(own, ignore_index=True) if own else pd.DataFrame(columns=_COLUMNS[n])
        for n, own in tables.items()
    }
    for name in ("neurons", "carriers"):
        for_facts(joined[name], facts)
    return Verdict(**joined, few=most)


def _tested(
    erasure: Erasure, evidence: Evidence, first: Prompt, texts: list[Passage]
) -> dict[str, pd.DataFrame]:
    """One fact's rows of each of the verdict's tables. `first` is its first usable wording."""
    pool, fact, key = erasure.pool, evidence.fact, {"fact": str(evidence.fact.id)}
    model, most = pool.model, few(pool.model)
    known = knowledge(pool, [first], [[peer.subject for peer in evidence.peers]])
    choice, effects = erasure.test(evidence, texts)
    found = {"known": known.assign(subject=fact.subject if first.subject else "")}
    found["effects"] = effects[effects["k"] == 0].drop(columns="k")
    found["erasures"] = effects.loc[effects["k"] > 0, _ERASURES]
    found["neurons"] = neuron_table(model, fact, choice)
    if evidence.peers:
        found["peers"] = pd.DataFrame([key | asdict(peer) for peer in evidence.peers])
    if evidence.peers and known["likely"][0]:
        found["shares"] = shares.shares(model, evidence.wordings, evidence.peers).assign(**key)[
            shares.COLUMNS
        ]
        if carried := Carrying.search(pool, evidence, min(most, 200)):
            found["transplants"], best = carried.test(pool.seed), carried.chosen[0]
            found["carriers"] = neuron_table(model, fact, Choice(best.units[:most], best.scores[:most]))
    return found


def _text(model: Model, corpus: Corpus) -> list[Passage]:
    parts = excerpts(model, read_corpus(corpus), length=_TEXT_TOKENS, predict=True)
    if not (passages := list(islice((part for part in parts if part.answer), _TEXTS))):
        raise ValueError("The corpus has too little text to measure a loss on.")
    return passages
