"""Figures of the neurons that support an answer."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from ffnmem.plot.inputs import groups_of, one_prompt, rows_of, titled, unit_columns, unit_names
from ffnmem.plot.panels import COLUMN, Style, band, coloured, finish, label_rows, legend_of
from ffnmem.plot.theme import BLACK, BLUE, DIVERGING, GREY, RED, axes, themed
from ffnmem.statistics import ablation_means, best_units, summarise
from ffnmem.validation import check_choice, check_count

_CHANGES = {"zeroed": "Zeroing", "doubled": "Doubling"}
_TOP: Style = {"color": RED, "marker": "o"}
_RANDOM: Style = {"color": GREY, "marker": "s", "linestyle": "--"}
_UNCHANGED: Style = {"color": BLACK, "linestyle": ":", "linewidth": 1}


@themed
def attribution_map(table: pd.DataFrame, *, prompt: int | str = 0, ax: Axes | None = None) -> Axes:
    """One prompt's scores, summed by layer and token, from `attribute(..., at="all", by_position=True)`."""
    table = rows_of(table, 'attribute(..., at="all", by_position=True)', "position", "score")
    rows, name = one_prompt(table, prompt, ["position", *unit_columns(table)])
    grid = rows.pivot_table(index=["position", "token"], columns="layer", values="score", aggfunc="sum")
    grid = grid.reindex(columns=range(rows["layer"].max() + 1)).fillna(0)
    ax = axes(ax, size=(COLUMN + 0.4, min(1.4 + 0.2 * len(grid), 16)))
    limit = np.abs(grid.to_numpy()).max() or 1
    image = ax.imshow(grid, cmap=DIVERGING, vmin=-limit, vmax=limit, aspect="auto")
    label_rows(ax, list(grid.index.get_level_values("token")))
    ax.locator_params(axis="x", integer=True)
    finish(ax, f"Where neurons support the answer: {name}", "Layer", "Token")
    ax.figure.colorbar(image, ax=ax, label="Summed score")
    return ax


@themed
def top_neurons(
    table: pd.DataFrame, *, count: int = 20, hue: str | None = None, ax: Axes | None = None
) -> Axes:
    """The `count` neurons or heads with the highest mean score over facts, from `attribute` or `locate`.

    A neuron scores zero in a prompt that doesn't list it. Each group shows its own best, and they
    share `count` between them.
    """
    table = rows_of(table, "attribute or locate", "layer", "score")
    units = unit_columns(table)
    rows_of(table, "attribute or locate", "head" if "head" in units else "neuron")
    check_count("count", count)
    groups = groups_of(table, hue, ["position", *units])
    each, best = max(1, count // len(groups)), []
    for rows, style in coloured(groups):
        named = rows.assign(**{name: "" for name in ("fact", "prompt") if name not in rows})
        best.append(best_units(named, units, each).assign(colour=style.get("color", BLUE)))
    shown = pd.concat(best, ignore_index=True)
    ax = axes(ax, size=(COLUMN, 1.5 + 0.15 * len(shown)))
    ax.barh(shown.index, shown["mean"], color=shown["colour"])
    ax.hlines(shown.index, shown["low"], shown["high"], color=BLACK, linewidth=0.8)
    names, label = unit_names(shown)
    label_rows(ax, names)
    score = "Score, summed over positions" if "position" in table else "Score"
    return finish(ax, titled(f"Top {units[-1]}s", groups), score, label, legend_of(groups, {}))


@themed
def ablation_curve(
    table: pd.DataFrame, *, change: str = "zeroed", hue: str | None = None, ax: Axes | None = None
) -> Axes:
    """The answer's mean probability as more neurons are "zeroed" or "doubled", from `against_chance`.

    Bands are 95% intervals over facts. With only one fact, the band is the range of its random sets.
    """
    check_choice("change", change, _CHANGES)
    table = rows_of(table, "against_chance", "fact", "change", "choice", "k", "sample")
    table = rows_of(table[table["change"] == change], f"against_chance in which neurons are {change}")
    groups = groups_of(table, hue, ["choice", "k", "sample"])
    ax = axes(ax, size=(COLUMN, 3.2))
    for rows, style in coloured(groups):
        ax.axhline(summarise(rows, "prob_before", [])["mean"].iloc[0], **_UNCHANGED | style)
        for choice, own in rows.groupby("choice"):
            band(ax, ablation_means(own), "k", **(_TOP if choice == "top" else _RANDOM) | style)
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if table["k"].max() <= 200 else (1,)))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.minorticks_off()
    ax.set_ylim(bottom=0)
    ranges = any(rows["fact"].nunique() == 1 for rows in groups.values())
    kinds = {"Top neurons": _TOP, "Unchanged": _UNCHANGED, "Matched random" + " (range)" * ranges: _RANDOM}
    title = titled(f"{_CHANGES[change]} the top neurons", groups)
    return finish(ax, title, f"Neurons {change}", "Probability of the answer", legend_of(groups, kinds))
