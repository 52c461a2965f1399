import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import ffnmem
from ffnmem import Fact, plot

FACTS = [Fact("法国的首都是", "巴黎", subject="法国"), Fact("英国的首都是", "伦敦", subject="英国")]


@pytest.fixture(scope="module")
def trace(tiny):
    return ffnmem.trace(tiny("bert"), FACTS, samples=1)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.filterwarnings("error")
def test_the_map_shows_the_first_prompts_effects_under_its_tokens(trace):
    figure = plot.trace_map(trace)
    figure.savefig(io.BytesIO(), dpi=30)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][:4] == [
        "[CLS]",
        "法 *",
        "国 *",
        "的",
    ]
    rows = trace[(trace["fact"] == FACTS[0].id) & (trace["site"] == "ffn")]
    assert "one of 2 prompts" in " ".join(figure.get_suptitle().split())
    drawn = figure.axes[1].collections[0].get_array()
    np.testing.assert_array_equal(drawn, rows["effect"].to_numpy().reshape(3, -1).T)


def test_the_roles_figure_draws_the_means_on_a_callers_axes(trace):
    ax = plt.subplots()[1]
    assert plot.trace_roles(trace, site="attention", ax=ax) is ax
    line = next(line for line in ax.lines if line.get_label() == "Last subject token")
    rows = trace.query("site == 'attention' and role == 'subject_last'")
    np.testing.assert_allclose(line.get_ydata(), rows.groupby("layer")["effect"].mean())


def test_facts_weigh_alike_whatever_their_prompts_and_tokens():
    rows = [("a", "p", 0.0), ("a", "p", 0.0), ("a", "p", 0.3), ("a", "q", 0.3), ("b", "r", 0.8)]
    table = pd.DataFrame(rows, columns=["fact", "prompt", "effect"]).assign(site="ffn", role="last", layer=0)
    summary = ffnmem.mean_by_role(table).iloc[0]
    assert summary[["mean", "low", "high", "n"]].tolist() == pytest.approx([0.5, 0.2, 0.8, 2])


def test_the_knockout_and_graft_curves_draw_their_tables(tiny):
    model = tiny("bert")
    table = ffnmem.knock_out(model, FACTS, [(2, 5)])
    _, answer, firing = plot.knockout_curve(table).lines
    means = table.groupby("layer")[["prob_before", "prob_after", "firing"]].mean()
    np.testing.assert_allclose(answer.get_ydata(), means["prob_after"] / means["prob_before"])
    np.testing.assert_allclose(firing.get_ydata(), means["firing"])
    grafts = table.assign(parts="ffn")
    gains = (grafts["logprob_after"] - grafts["logprob_before"]).groupby(grafts["layer"]).mean()
    np.testing.assert_allclose(plot.graft_curve(grafts).lines[1].get_ydata(), gains)


@pytest.mark.parametrize("name", ["trace_map", "trace_roles", "knockout_curve", "graft_curve"])
def test_another_verbs_table_is_refused(tiny, name):
    with pytest.raises(ValueError, match="needs the rows of"):
        getattr(plot, name)(ffnmem.score(tiny("bert"), FACTS))
