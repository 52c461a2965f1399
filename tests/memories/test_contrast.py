import numpy as np
import pytest

import ffnmem
from ffnmem.model.prompts import Passage

COUNTRIES = ["France", "Peru", "Japan", "Italy", "Spain", "Egypt", "China", "Poland"]
CAPITALS = [f"The capital of {country} is" for country in COUNTRIES]


def test_scores_follow_their_definition(tiny, oracle):
    judge = oracle("bert")
    first, second = CAPITALS[:3], [f"{country} is" for country in COUNTRIES[:5]]
    passages = [
        Passage(ids=judge.tokenizer(s).input_ids, tokens=(), answer=(0,), targets=(0,))
        for s in first + second
    ]
    a, b = np.split(np.stack([judge.read(passage)[0][:, -2] for passage in passages]), [3])
    spread = np.sqrt((3 * a.var(0) + 5 * b.var(0)) / 6)
    expected = (a.mean(0) - b.mean(0)) / (spread + spread.mean(1, keepdims=True))

    table = ffnmem.contrast(tiny("bert"), first, second, word="is", top_k=None)
    where = table["layer"], table["neuron"]
    np.testing.assert_allclose(table["score"], expected[where], atol=1e-3)
    np.testing.assert_allclose(table["mean_first"], a.mean(0)[where], atol=1e-4)
    np.testing.assert_allclose(table["auc"], (a[:, None] > b).mean((0, 1))[where])
    assert table["score"].abs().is_monotonic_decreasing
    assert table["p_value"].min() > 0.5 / 56  # there are only 56 ways to choose 3 of 8


def test_a_real_difference_is_significant_and_an_arbitrary_split_is_not(tiny):
    model = tiny("gpt2")
    marked = [sentence.replace(" is", " [[is]]") for sentence in CAPITALS]
    other = [sentence.replace(" is", " [[was]]") for sentence in CAPITALS]
    assert ffnmem.contrast(model, marked, other)["p_value"][0] < 0.01
    assert ffnmem.contrast(model, marked[::2] + other[1::2], marked[1::2] + other[::2])["p_value"][0] > 0.05


def test_a_group_needs_two_sentences(tiny):
    with pytest.raises(ValueError, match="at least two"):
        ffnmem.contrast(tiny("gpt2"), CAPITALS[0], CAPITALS, word="is")
