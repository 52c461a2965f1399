import io

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import ffnmem
from ffnmem import Fact, plot

FACT = Fact("None of [X] is from", "1984", subject="Peru")


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def through_csv(table):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)))


def test_a_token_that_pandas_reads_as_missing_keeps_its_row(real):
    model = real("openai-community/gpt2")
    table = ffnmem.attribute(model, FACT, method="gradient", at="all", by_position=True, top_k=2000)
    assert through_csv(table)["token"].isna().any()
    assert len(plot.attribution_map(through_csv(table)).get_yticks()) == table["position"].nunique()


def test_a_word_that_pandas_reads_as_a_number_is_drawn(tiny):
    table = through_csv(ffnmem.walk_ffn(tiny("gpt2"), "In [[1]]"))
    assert "“1”" in plot.ffn_walk(table).get_suptitle()
    assert plot.ffn_walk(table, ax=plt.gca()).get_title("left").startswith("Activations")


def test_located_neurons_are_drawn_with_or_without_their_fact(tiny):
    table = ffnmem.locate(tiny("gpt2"), FACT, method="random", k=3)
    assert len(plot.top_neurons(table).patches) == 3
    assert len(plot.top_neurons(table.drop(columns="fact")).patches) == 3
    with pytest.raises(ValueError, match="needs the rows"):
        plot.top_neurons([(1, 2)])


def test_means_keep_their_unit(tiny):
    means = ffnmem.mean_by_role(ffnmem.trace(tiny("gpt2"), FACT, samples=1), value="log_effect")
    assert "nats" in plot.trace_roles(means).axes[0].get_ylabel()
    with pytest.raises(ValueError, match="holds means of 'log_effect'"):
        plot.trace_roles(means, value="effect")
    assert len(ffnmem.summarise(means, "mean", "site", over="layer")) == 3
