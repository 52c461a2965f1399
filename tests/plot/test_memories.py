import matplotlib.pyplot as plt
import numpy as np
import pytest

import ffnmem
from ffnmem import Fact, plot


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@pytest.mark.parametrize("value", ["rank", "prob"])
def test_the_lens_marks_each_sub_layer_with_the_mean_of_the_wordings(tiny, value):
    table = ffnmem.logit_lens(tiny("gpt2"), Fact("法国的首都是", "巴黎", paraphrases=["法国首都："]))
    lines = {line.get_label(): line for line in plot.logit_lens(table, value=value).lines}
    first, second = table[value][1::2].to_numpy().reshape(2, -1)
    mean = np.sqrt(first * second) if value == "rank" else (first + second) / 2
    np.testing.assert_allclose(lines["After the FFN"].get_ydata(), mean, rtol=1e-5)


@pytest.mark.parametrize(("architecture", "panels"), [("bert", 5), ("llama", 6)])
def test_the_walk_has_a_panel_for_each_step(tiny, architecture, panels):
    table = ffnmem.walk_ffn(tiny(architecture), "法国的首都", "法国")
    figure = plot.ffn_walk(table)
    assert len(figure.axes) == panels
    drawn = [segment[1, 1] for segment in figure.axes[-1].collections[0].get_segments()]
    np.testing.assert_allclose(drawn, table.query("stage == 'sum'")["value"][-32:])
    with pytest.raises(ValueError, match="no position 99"):
        plot.ffn_walk(table, position=99)


def test_the_contrast_stars_only_significant_neurons(tiny):
    table = ffnmem.contrast(tiny("gpt2"), ["a [[b]]", "c [[b]]"], ["d [[b]]", "e [[b]]"], top_k=2)
    ax = plot.contrast(table.assign(p_value=[0.01, 0.5]))
    assert [label.get_text().startswith("*") for label in ax.get_yticklabels()] == [True, False]


@pytest.mark.parametrize("word", ["𠮷", "𠮷𠮷", "法国"])
def test_the_walks_title_spells_the_word_once_however_it_is_cut(tiny, word):
    table = ffnmem.walk_ffn(tiny("gpt2"), f"a [[{word}]] b")
    assert "𠮷" not in word or table["position"].nunique() > len(word)
    assert f"“{word}”" in plot.ffn_walk(table).get_suptitle().split("a token of")[-1]


@pytest.mark.parametrize("figure", [plot.logit_lens, plot.ffn_walk, plot.contrast])
def test_another_verbs_table_is_refused(tiny, figure):
    with pytest.raises(ValueError, match="needs the rows of"):
        figure(ffnmem.score(tiny("gpt2"), Fact("法国的首都是", "巴黎")))
