"""Figures of what the FFNs do: the logit lens, one word's walk, and a contrast."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ffnmem.plot.inputs import neuron_names, of_first_prompt, rows_of, titled
from ffnmem.plot.theme import BLUE, GREY, ORANGE, RED, axes, themed
from ffnmem.validation import check_choice, check_count

_SITES = {"attention": ("After attention", ORANGE, "s"), "ffn": ("After the FFN", BLUE, "o")}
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
def logit_lens(table: pd.DataFrame, *, value: str = "rank", ax: Axes | None = None) -> Axes:
    """The first prompt's `value`, "rank" or "prob", after each sub-layer, in that sub-layer's colour."""
    check_choice("value", value, ("rank", "prob"))
    table = rows_of(table, "logit_lens", "layer", "site", value)
    rows = of_first_prompt(table)
    x, y = (rows["layer"] + np.where(rows["site"] == "ffn", 0.25, -0.25)).to_numpy(), rows[value].to_numpy()
    ax = axes(ax)
    for site, (label, colour, marker) in _SITES.items():
        own = np.flatnonzero(rows["site"] == site)
        for end in own[own > 0]:
            ax.plot(x[end - 1 : end + 1], y[end - 1 : end + 1], color=colour)
        ax.plot(x[own], y[own], marker, color=colour, markersize=4, label=label, zorder=3)
    if value == "rank":
        ax.set(yscale="log", ylim=(max(10, 1.5 * y.max()), 0.75), ylabel="Rank of the answer")
        ax.yaxis.set_major_formatter("{x:,.0f}")
        ax.minorticks_off()
    else:
        ax.set_ylabel("Probability of the answer")
    ax.locator_params(axis="x", integer=True, nbins=14)
    ax.set(xlabel="Layer", title=titled("Logit lens for", rows))
    ax.grid(axis="y")
    ax.legend()
    return ax


@themed
def ffn_walk(
    table: pd.DataFrame, *, position: int | None = None, stage: str | None = None, ax: Axes | None = None
) -> Axes | Figure:
    """One token's numbers at each stage, from `walk_ffn`. `position` defaults to the word's last token.

    A panel's width is in proportion to its vector's length. Given `ax`, only `stage`, or else the
    activations, is drawn.
    """
    table = rows_of(table, "walk_ffn", "stage", "word")
    position = table["position"].max() if position is None else position
    rows = table[table["position"] == position]
    if rows.empty:
        raise ValueError(f"The table has no position {position}, only {sorted(set(table['position']))}.")
    vectors = {name: own["value"].to_numpy() for name, own in rows.groupby("stage")}
    shown = [name for name in _STAGES if name in vectors]
    if stage or ax:
        check_choice("stage", stage or "activation", shown)
        shown = [stage or "activation"]
    if ax:
        return _stage(ax, shown[0], vectors, "")
    figure, panels = plt.subplots(
        len(shown), figsize=(8, 0.6 + 1.25 * len(shown)), sharex=True, squeeze=False
    )
    for number, (name, panel) in enumerate(zip(shown, panels[:, 0], strict=True), start=1):
        _stage(panel, name, vectors, f"{number}. ").label_outer()
    word, token = rows["word"].iloc[0], rows["token"].iloc[0].strip()
    part = "" if table["position"].nunique() == 1 else f", a token of “{word}”,"
    figure.suptitle(f"“{token}”{part} through the FFN of layer {rows['layer'].iloc[0]}")
    return figure


def _stage(ax: Axes, stage: str, vectors: dict[Any, np.ndarray], number: str) -> Axes:
    """Where a few numbers dwarf the others they run off the axis, and a note says so."""
    values, widest = vectors[stage], max(map(len, vectors.values()))
    wide = stage in _WIDE
    colours = np.where(values > 0, RED, GREY).tolist() if wide else BLUE
    ax.vlines(np.arange(len(values)), 0, values, colors=colours, linewidth=max(0.5, 250 / widest))
    title = f"{number}{_STAGES[stage]}: {_describe(stage, vectors)}"
    ax.set(xlabel="Dimension of the stream, or neuron", ylabel="Value", title=title)
    ax.margins(x=0.01, y=0.15)
    best, limit = np.abs(values).argmax(), 2 * np.quantile(np.abs(values), 0.99)
    if stage == "activation":
        side = "left" if best < widest / 2 else "right"
        ax.annotate(
            f" neuron {best}: {values[best]:.2f} ", (best, values[best]), va="center", ha=side, size=8
        )
    elif abs(values[best]) > 2 * limit > 0:
        ax.set_ylim(-limit, limit)
        note = f"{(np.abs(values) > limit).sum()} off the axis, as far as {values[best]:.3g}"
        ax.annotate(note, (1, 1), xycoords="axes fraction", ha="right", va="top", size=8)
    return ax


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
    rows = table.head(count)
    ax = axes(ax, size=(5.6, 1.4 + 0.19 * len(rows)))
    y = np.arange(len(rows))
    ax.hlines(y, rows["mean_first"], rows["mean_second"], color=GREY, linewidth=1)
    ax.plot(rows["mean_first"], y, "o", color=RED, label=labels[0])
    ax.plot(rows["mean_second"], y, "s", color=BLUE, label=labels[1])
    names, label = neuron_names(rows)
    ax.set_yticks(
        y, ["* " * (p < _SIGNIFICANT) + name for p, name in zip(rows["p_value"], names, strict=True)]
    )
    ax.set_ylim(len(rows) - 0.4, -1.6)
    title = "Neurons that separate the groups (* p < 0.05 over all neurons)"
    ax.set(xlabel="Mean activation at the word", ylabel=label, title=title)
    ax.legend(loc="upper right", ncols=2, borderaxespad=0)
    return ax
