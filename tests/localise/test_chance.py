import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffnmem
from ffnmem.localise.chance import matched_random

FACT = ffnmem.Fact("The capital of France is", "Paris")


@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 999)), min_size=1, max_size=12), st.integers(0, 9))
def test_stand_ins_match_layer_and_size_and_never_repeat(chosen, seed):
    pairs, sizes = np.array(sorted(chosen)), np.tile(np.arange(1000.0), (3, 1))
    for drawn in matched_random(sizes, pairs, 3, np.random.default_rng(seed)):
        assert (drawn[:, 0] == pairs[:, 0]).all()
        assert np.abs(drawn[:, 1] - pairs[:, 1]).max() <= 20 + 2 * len(pairs)
        assert len(set(map(tuple, drawn.tolist())) - chosen) == len(pairs)


def test_the_top_rows_are_those_of_ablate_and_amplify(tiny):
    model = tiny("gpt2")
    neurons = ffnmem.attribute(model, FACT, top_k=5)
    table = ffnmem.against_chance(model, FACT, neurons, samples=3)
    assert sorted(set(table.k)) == [1, 2, 5]
    top = table.query("choice == 'top' and k == 2").set_index("change").prob_after
    assert top["zeroed"] == pytest.approx(
        ffnmem.ablate(model, FACT, neurons[:2]).prob_after[0], rel=1e-3, abs=0
    )
    assert top["doubled"] == pytest.approx(
        ffnmem.amplify(model, FACT, neurons[:2]).prob_after[0], rel=1e-3, abs=0
    )


def test_intervals_are_over_facts_not_rows():
    table = pd.DataFrame({"fact": ["a"] * 99 + ["b"], "kind": "x", "change": [0.0] * 99 + [1.0]})
    assert ffnmem.summarise(table, "change", ["kind"]).iloc[0].tolist() == ["x", 0.5, 0.0, 1.0, 2]
