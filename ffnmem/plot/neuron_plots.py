"""Figures of one prompt's neurons."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ffnmem.plot.inputs import neuron_names, of_first_prompt, rows_of, titled
from ffnmem.plot.theme import BLUE, DIVERGING, GREY, RED, axes, themed
from ffnmem.validation import check_count


@themed
def attribution_map(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Layer × token sums of the first prompt's scores, from `attribute(..., at="all", by_position=True)`."""
    table = rows_of(table, 'attribute(..., at="all", by_position=True)', "position", "score")
    rows = of_first_prompt(table)
    grid = rows.pivot_table(index=["position", "token"], columns="layer", values="score", aggfunc="sum")
    grid = grid.reindex(columns=range(rows["layer"].max() + 1)).fillna(0)
    ax = axes(ax, size=(6.4, min(1.4 + 0.28 * len(grid), 16)))
    limit = np.abs(grid.to_numpy()).max() or 1
    image = ax.imshow(grid, cmap=DIVERGING, vmin=-limit, vmax=limit, aspect="auto")
    ax.set_yticks(range(len(grid)), grid.index.get_level_values("token"))
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Layer", ylabel="Token", title="Where neurons support the answer")
    ax.figure.colorbar(image, ax=ax, label="Sum of the neurons' scores")
    return ax


@themed
def top_neurons(table: pd.DataFrame, *, count: int = 20, ax: Axes | None = None) -> Axes:
    """The first prompt's best neurons, from `attribute` or `locate`."""
    table = rows_of(table, "attribute or locate", "layer", "neuron", "score")
    check_count("count", count)
    rows = of_first_prompt(table).nlargest(count, "score")
    ax = axes(ax, size=(4.8, 1.2 + 0.19 * len(rows)))
    ax.barh(range(len(rows)), rows["score"], color=BLUE)
    names, label = neuron_names(rows)
    ax.set_yticks(range(len(rows)), names)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.set(xlabel="Score", ylabel=label, title=titled("Top neurons for", rows))
    return ax


@themed
def ablation_curve(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The first prompt's probability as more neurons are zeroed, from `against_chance`."""
    table = rows_of(table, "against_chance", "change", "choice", "k")
    rows = of_first_prompt(table)
    rows = rows[rows["change"] == "zeroed"]
    top = rows[rows["choice"] == "top"]
    random = rows[rows["choice"] == "random"].groupby("k")["prob_after"].agg(["mean", "min", "max"])
    ax = axes(ax, size=(5.6, 3.6))
    ax.axhline(rows["prob_before"].iloc[0], color="black", linestyle=":", linewidth=1, label="Unchanged")
    ax.fill_between(random.index, random["min"], random["max"], color=GREY, alpha=0.25, linewidth=0)
    ax.plot(
        random["mean"], color=GREY, marker="s", markersize=3, label="Matched random neurons (mean, range)"
    )
    ax.plot(top["k"], top["prob_after"], color=RED, marker="o", label="Top neurons")
    ax.set_xscale("log")
    ax.set_xticks(top["k"], [str(k) for k in top["k"]])
    ax.minorticks_off()
    ax.set_ylim(bottom=0)
    title = titled("Zeroing the neurons of", rows)
    ax.set(xlabel="Neurons zeroed", ylabel="Probability of the answer", title=title)
    ax.legend()
    return ax
