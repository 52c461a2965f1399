"""Figures of many facts and several models, on made-up tables."""

from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import ffnmem
from ffnmem import plot

LAYERS, SIZES = range(3), (1, 5, 20)
SITES = ["attention", "ffn"]
# Each figure's key columns, and the values that they take.
KEYS = {
    "ablation_curve": {"change": ["zeroed"], "choice": ["top", "random"], "k": SIZES, "sample": [0]},
    "top_neurons": {"layer": LAYERS, "neuron": [4, 7]},
    "logit_lens": {"layer": LAYERS, "site": SITES},
    "knockout_curve": {"layer": LAYERS, "first_layer": [0]},
    "graft_curve": {"layer": LAYERS, "parts": SITES},
    "trace_roles": {"layer": LAYERS, "site": SITES, "role": ["subject_last"], "position": [1]},
    "shares": {"readout": ["answer", "name"], "part": ["ffn", "later_ffn", "attention"]},
    "neuron_curves": {"curve": ["transplant", "erase"], "choice": ["found", "random"], "k": SIZES},
    "verdict": {"choice": ["located", "rival"], "test": ["paraphrase", "same_relation"], "n": [3]},
}
NUMBERS = "prob_before prob_after logprob_before logprob_after score rank effect share change"


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def made_up(name, seed=0, facts="abc"):
    keys = {"fact": ["all"] if name == "verdict" else list(facts), **KEYS[name]}
    table = pd.DataFrame(product(*keys.values()), columns=list(keys))
    rng = np.random.default_rng(seed)
    numbers = {column: rng.uniform(0.1, 0.9, len(table)) for column in NUMBERS.split() if column not in keys}
    return table.assign(prompt=table["fact"], change_low=0.0, change_high=1.0, **numbers)


def draw(name, table, **options):
    role = {"role": "subject_last"} if name == "trace_roles" else {}
    return getattr(plot, name)(table, **{"ax": plt.subplots()[1]} | role | options)


def heights(ax):
    """Every number that the lines and bars show."""
    bars = [value for bar in ax.patches for value in (bar.get_height(), bar.get_width())]
    return np.concatenate([bars, *(line.get_ydata() for line in ax.lines)])


@pytest.mark.parametrize("name", KEYS)
def test_stacked_results_are_refused_or_drawn_apart_but_never_pooled(name):
    first, second = made_up(name), made_up(name, seed=1)
    with pytest.raises(ValueError, match="name it in hue="):
        draw(name, pd.concat([first, second]))
    ax = draw(name, pd.concat([first.assign(run="one"), second.assign(run="two")]), hue="run")
    together = heights(ax)
    for alone in (first, second):
        ax = draw(name, alone)
        own = [bar.get_height() for bar in ax.patches] if name == "shares" else heights(ax)
        assert np.isclose(np.array(own)[:, None], together).any(axis=1).all()


def test_models_stay_apart_unasked_and_relations_have_names():
    tables = [
        made_up("logit_lens", facts=facts).assign(model=facts, relation="P36") for facts in ("ab", "cde")
    ]
    ax = plot.logit_lens(pd.concat(tables), hue="relation")
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["ab, capital", "cde, capital"]
    assert "2 to 3 facts" in ax.get_title("left")
    traces = pd.concat(made_up("trace_roles", seed).assign(model=f"m{seed}") for seed in (0, 1))
    assert ffnmem.mean_by_role(traces)["model"].tolist() == ["m0"] * 6 + ["m1"] * 6
    assert len(plot.trace_roles(traces).axes) == 4


def test_the_ablation_curve_averages_the_same_facts_at_every_size():
    table = made_up("ablation_curve", facts="ab").query("choice == 'top'")
    table = table.assign(k=[1, 5, 20, 1, 5, 7], prob_after=[0.8, 0.6, 0.2, 0.4, 0.2, 0.1])
    ax = plot.ablation_curve(table)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[1, 0.6], [5, 0.4], [20, 0.15]])
    assert ax.collections[0].get_paths()[0].get_extents().intervaly == pytest.approx([0.1, 0.8])


def test_a_neuron_scores_zero_where_it_is_not_listed_and_facts_weigh_alike():
    rows = [("a", "p", 1, 0.8), ("a", "q", 2, 0.4), ("b", "r", 2, 0.6)]
    ax = plot.top_neurons(pd.DataFrame(rows, columns=["fact", "prompt", "neuron", "score"]).assign(layer=0))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0·2", "0·1"]
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0.4, 0.2])


def test_a_map_draws_the_chosen_prompt_and_says_that_there_are_others():
    table = made_up("top_neurons").assign(position=0, token="x")
    for prompt in (1, "b"):
        ax = plot.attribution_map(table, prompt=prompt)
        expected = table[table["fact"] == "b"].groupby("layer")["score"].sum()
        np.testing.assert_allclose(ax.images[0].get_array()[0], expected)
        assert " ".join(ax.get_title("left").split()).endswith("b (one of 3 prompts)")
    with pytest.raises(ValueError, match="number below 3"):
        plot.attribution_map(table, prompt=3)
    with pytest.raises(ValueError, match="one at a time"):
        plot.attribution_map(pd.concat([table, table.assign(score=0.0)]))


def test_a_wording_that_is_listed_twice_is_drawn_once(tiny):
    fact = ffnmem.Fact("法国的首都是", "巴黎", paraphrases=["法国的首都是"])
    table = ffnmem.attribute(tiny("gpt2"), fact, method="gradient", top_k=3)
    assert [bar.get_width() for bar in plot.top_neurons(table).patches] == pytest.approx(
        list(table["score"][:3])
    )


@pytest.mark.parametrize("names", [list(KEYS)[:4], list(KEYS)[4:8], ["verdict", "logit_lens"] * 2])
def test_in_a_grid_no_label_covers_data_or_leaves_the_page(names):
    figure, grid = plt.subplots(2, 2, figsize=(7, 6), layout="constrained")
    for name, ax in zip(names, grid.flat, strict=True):
        table = pd.concat(made_up(name).assign(model=model) for model in ("gpt2-medium", "bert-base-chinese"))
        draw(name, table, ax=ax)
    figure.draw_without_rendering()
    for ax in grid.flat:
        box = ax.get_tightbbox()
        assert figure.bbox.padded(1).contains(*box.min) and figure.bbox.padded(1).contains(*box.max)
        assert not any(box.overlaps(other.bbox) for other in grid.flat if other is not ax)
        assert not ax.get_legend().get_window_extent().overlaps(ax.xaxis.get_tightbbox())
        assert not ax.get_legend().get_window_extent().overlaps(ax.bbox)
