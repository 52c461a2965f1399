from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest

import ffnmem
from ffnmem.localise.knowledge_neurons import knowledge_neurons

FACTS = ffnmem.load_facts("bundled", language="en", relations=["capital", "continent"], limit=6)


def plain_selection(model, facts, method, threshold):
    """The paper's loop over one relation, from the public table of scores."""
    table = ffnmem.attribute(model, facts, method=method, top_k=None)
    table = table[table["score"] >= threshold * table.groupby(["fact", "prompt"])["score"].transform("max")]
    counts = Counter(zip(table["fact"], table["layer"], table["neuron"], strict=True))
    prompts, percent = table.groupby("fact")["prompt"].nunique(), 70
    for _ in range(7):
        kept = {key for key, count in counts.items() if 100 * count >= max(300, percent * prompts[key[0]])}
        percent += 5 * (len(kept) > 5 * len(facts)) - 5 * (len(kept) < 2 * len(facts))
    return kept


def triples(table):
    return set(zip(table["fact"], table["layer"], table["neuron"], strict=True))


@pytest.mark.parametrize(
    ("method", "given", "threshold"),
    [("integrated_gradients", None, 0.2), ("activation", None, 0.5), ("activation", 0.7, 0.7)],
)
def test_the_selection_is_the_papers(method, given, threshold, tiny):
    model = tiny("bert")
    found = knowledge_neurons(model, FACTS, attribution=method, threshold=given)
    relations = [[fact for fact in FACTS if fact.relation == name] for name in ("capital", "continent")]
    assert triples(found) == set().union(
        *(plain_selection(model, own, method, threshold) for own in relations)
    )
    assert found.groupby("fact")["score"].is_monotonic_decreasing.all()


def test_share_moves_towards_the_target(tiny):
    options = {"attribution": "activation", "min_prompts": 1}
    few, fixed, many = (
        len(knowledge_neurons(tiny("bert"), FACTS, target=t, **options)) for t in [(0, 0), None, (99, 99)]
    )
    assert few < fixed < many


def test_one_wording_is_enough_and_k_keeps_the_best(tiny):
    fact = replace(FACTS[0], paraphrases=())
    best = ffnmem.attribute(tiny("gpt2"), fact, method="integrated_gradients", top_k=2)
    found = knowledge_neurons(tiny("gpt2"), [fact, fact], k=2)
    assert triples(found) == triples(best)
    assert found["share"].tolist() == [1, 1]


def test_a_run_gives_what_the_direct_call_does(tiny, tmp_path):
    facts = sorted(FACTS, key=lambda fact: fact.subject)
    direct = knowledge_neurons(tiny("bert"), facts, attribution="activation")
    chunked = ffnmem.Run(tmp_path).table(
        "found", knowledge_neurons, tiny("bert"), facts, attribution="activation"
    )
    pd.testing.assert_frame_equal(chunked, direct, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"k": 0},
        {"threshold": 2},
        {"share": "most"},
        {"min_prompts": 0},
        {"target": (5, 2)},
        {"attribution": "relp"},
    ],
    ids=str,
)
def test_mistakes_are_named(options, tiny):
    with pytest.raises(ValueError, match=next(iter(options))):
        knowledge_neurons(tiny("bert"), FACTS, **options)
