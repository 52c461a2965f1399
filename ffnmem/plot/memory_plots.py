"""Figures of what the FFNs do: the logit lens, one word's walk, and a contrast."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ffnmem.plot.inputs import distinct, groups_of, rows_of, titled, unit_columns, unit_names
from ffnmem.plot.panels import COLUMN, PAGE, Style, coloured, finish, label_rows, legend_of
from ffnmem.plot.theme import BLUE, GREY, ORANGE, RED, axes, themed
from ffnmem.statistics import geometric_mean, summarise
from ffnmem.validation import check_choice, check_count

_SITES = {"attention": "After attention", "ffn": "After the FFN"}
_MARKS: dict[str, Style] = {
    "After attention": {"color": ORANGE, "marker": "s", "markerfacecolor": "white", "linestyle": ""},
    "After the FFN": {"color": BLUE, "marker": "o", "linestyle": ""},
}
_STAGES = {
    "input": "Input",
    "expansion": "Expansion by the keys",
    "gate": "Gate",
    "activation": "Activations",
    "contraction": "Contraction by the values",
    "sum": "Sum with the residual stream",
}
_WIDE = ("expansion", "gate", "activation")
_SIGNIFICANT = 0.05


@themed
def logit_lens(
    table: pd.DataFrame, *, value: str = "rank", hue: str | None = None, ax: Axes | None = None
) -> Axes:
    """The answer's `value`, "rank" or "prob", after each attention and each FFN, from `logit_lens`.

    Several prompts give the mean probability, or the geometric mean of the ranks.
    """
    check_choice("value", value, ("rank", "prob"))
    table = rows_of(table, "logit_lens", "fact", "layer", "site", value)
    groups = groups_of(table, hue, ["layer", "site"])
    ax, average = axes(ax, size=(COLUMN, 3.1)), geometric_mean if value == "rank" else summarise
    for rows, style in coloured(groups):
        means = average(rows, value, ["layer", "site"]).sort_values(["layer", "site"])
        x, y = (
            means["layer"].to_numpy() + np.where(means["site"] == "ffn", 0.25, -0.25),
            means["mean"].to_numpy(),
        )
        ax.fill_between(
            x, means["low"], means["high"], alpha=0.18, linewidth=0, color=style.get("color", GREY)
        )
        for site, label in _SITES.items():
            own, mark = np.flatnonzero(means["site"] == site), _MARKS[label] | style
            # The step that leads to a point takes its colour, to show which sub-layer made the change.
            for end in own[own > 0]:
                ax.plot(x[end - 1 : end + 1], y[end - 1 : end + 1], color=mark["color"], linewidth=1.2)
            ax.plot(x[own], y[own], markersize=3, label=label, zorder=3, **mark)
    if value == "rank":
        ax.set(yscale="log", ylim=(max(10, 1.5 * ax.dataLim.ymax), 0.75))
        ax.yaxis.set_major_formatter("{x:,.0f}")
        ax.minorticks_off()
    ax.locator_params(axis="x", integer=True)
    ax.grid(axis="y")
    label = "Rank of the answer" if value == "rank" else "Probability of the answer"
    return finish(ax, titled("Logit lens", groups), "Layer", label, legend_of(groups, _MARKS))


@themed
def ffn_walk(
    table: pd.DataFrame, *, position: int | None = None, stage: str | None = None, ax: Axes | None = None
) -> Axes | Figure:
    """One token's numbers at each stage, from `walk_ffn`. `position` defaults to the word's last token.

    The panels share an x axis, so the neurons reach further than the stream's dimensions. Given `ax`,
    only `stage` is drawn, by default the activations.
    """
    table = rows_of(table, "walk_ffn", "stage", "word")
    table = distinct(table, ["position", "stage", "unit"])
    position = table["position"].max() if position is None else position
    rows = table[table["position"] == position]
    if rows.empty:
        raise ValueError(f"The table has no position {position}, only {sorted(set(table['position']))}.")
    vectors = {name: own["value"].to_numpy() for name, own in rows.groupby("stage")}
    shown = [name for name in _STAGES if name in vectors]
    if stage or ax:
        check_choice("stage", stage or "activation", shown)
        shown = [stage or "activation"]
    word, token = rows["word"].iloc[0], rows["token"].iloc[0].strip()
    if ax:
        return _stage(ax, shown[0], vectors, f"{_STAGES[shown[0]]} at “{token}”")
    figure, panels = plt.subplots(
        len(shown), figsize=(PAGE, 0.6 + 1.25 * len(shown)), sharex=True, squeeze=False
    )
    for number, (name, panel) in enumerate(zip(shown, panels[:, 0], strict=True), start=1):
        _stage(panel, name, vectors, f"{number}. {_STAGES[name]}").label_outer()
    part = "" if table["position"].nunique() == 1 else f", a token of “{word}”,"
    figure.suptitle(f"“{token}”{part} through the FFN of layer {rows['layer'].iloc[0]}")
    return figure


def _stage(ax: Axes, stage: str, vectors: dict[Any, np.ndarray], heading: str) -> Axes:
    """One stage's numbers as bars. A few that dwarf the others are cut off, and the title says so."""
    values, widest = vectors[stage], max(map(len, vectors.values()))
    colours = np.where(values > 0, RED, GREY).tolist() if stage in _WIDE else BLUE
    ax.vlines(np.arange(len(values)), 0, values, colors=colours, linewidth=max(0.5, 100 / widest))
    ax.margins(x=0.01, y=0.15)
    title = f"{heading}: {_describe(stage, vectors)}"
    best, limit = np.abs(values).argmax(), 2 * np.quantile(np.abs(values), 0.99)
    if stage == "activation":
        title += f"; neuron {best} has {values[best]:.2f}"
    elif abs(values[best]) > 2 * limit > 0:
        ax.set_ylim(-limit, limit)
        title += f"; {(np.abs(values) > limit).sum()} cut off, as far as {values[best]:.3g}"
    return finish(ax, title, "Dimension of the stream, or neuron", "Value")


def _describe(stage: str, vectors: dict[Any, np.ndarray]) -> str:
    values = vectors[stage]
    size = f"{len(values):,} numbers"
    if stage in _WIDE:
        return f"{size}, {(values > 0).sum():,} above zero ({(values > 0).mean():.1%})"
    stream = f" (the stream alone: {np.linalg.norm(vectors['stream']):.3g})" if stage == "sum" else ""
    return f"{size}, norm {np.linalg.norm(values):.3g}{stream}"


@themed
def contrast(
    table: pd.DataFrame,
    *,
    labels: Sequence[str] = ("First group", "Second group"),
    count: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """The best neurons' mean activations in each group, from `contrast`. A star marks p < 0.05."""
    table = rows_of(table, "contrast", "mean_first", "mean_second", "p_value")
    check_count("count", count)
    table = distinct(table, unit_columns(table))
    rows = table.head(count)
    ax, y = axes(ax, size=(COLUMN, 1.7 + 0.15 * len(rows))), np.arange(len(rows))
    ax.hlines(y, rows["mean_first"], rows["mean_second"], color=GREY, linewidth=1)
    (first,) = ax.plot(rows["mean_first"], y, "o", color=RED, markersize=4)
    (second,) = ax.plot(rows["mean_second"], y, "s", color=BLUE, markersize=4)
    names, label = unit_names(rows)
    label_rows(ax, ["* " * (p < _SIGNIFICANT) + name for p, name in zip(rows["p_value"], names, strict=True)])
    title = "Neurons that separate the groups (* p < 0.05, corrected)"
    return finish(ax, title, "Mean activation at the word", label, {labels[0]: first, labels[1]: second})
