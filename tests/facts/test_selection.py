from collections import Counter

import pytest

from ffnmem import load_facts

ROWS = [
    {"prompt": f"{relation} {number} is", "answer": "x", "relation": relation}
    for relation, size in [("big", 50), ("middle", 20), ("small", 2)]
    for number in range(size)
]


def test_limit_is_even_over_relations_until_one_runs_out():
    assert Counter(fact.relation for fact in load_facts(ROWS, limit=12)) == {
        "big": 5,
        "middle": 5,
        "small": 2,
    }
    assert load_facts(ROWS, limit=1000) == load_facts(ROWS)


def test_sample_follows_the_seed_and_not_the_order_of_rows():
    chosen = load_facts(ROWS, limit=11, seed=3)
    assert chosen == load_facts(ROWS[::-1], limit=11, seed=3)[::-1]
    assert set(chosen) < set(load_facts(ROWS, limit=20, seed=3))
    assert chosen != load_facts(ROWS, limit=11, seed=4)


def test_samples_of_aligned_facts_are_aligned():
    english, chinese = (load_facts("bundled", language=code, limit=25) for code in ("en", "zh"))
    assert [fact.id[:-2] for fact in english] == [fact.id[:-2] for fact in chinese]
    assert set(load_facts("bundled", limit=50)) == {*english, *chinese}


def test_relations():
    assert len(load_facts(ROWS, relations="small")) == 2
    assert len(load_facts(ROWS, relations=["small", "middle"])) == 22


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relations": ["huge"]}, "Unknown relation 'huge'. Choose from: big, middle, small"),
        ({"relations": []}, "relations is empty"),
        ({"relations": 36}, "Unknown relation 36"),
        ({"limit": 0}, "limit must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"language": "en"}, "no language column"),
        ({"language": ["en"]}, "one code"),
        ({"split": "train"}, "split= picks"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        load_facts(ROWS, **options)
