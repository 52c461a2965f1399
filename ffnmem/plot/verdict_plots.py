"""Figures of a verdict."""

from itertools import product
from textwrap import fill

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ffnmem.plot.inputs import Groups, groups_of, rows_of, titled
from ffnmem.plot.panels import COLUMN, PAGE, Style, band, coloured, finish, label_rows, legend_of, wrap
from ffnmem.plot.theme import BLACK, BLUE, GREY, ORANGE, RED, axes, themed
from ffnmem.statistics import on_shared_sizes, over_facts

NAMES = {
    "paraphrase": "unseen wordings",
    "new_context": "the wording in new contexts",
    "same_relation": "facts with the same relation",
    "other_subject": "the wording with other subjects",
    "same_answer": "facts with the same answer",
    "bare_answer": "the answer in neutral sentences",
    "same_subject": "facts about the same subject",
    "unrelated": "unrelated facts",
    "text": "ordinary text",
}
_CHOICES = {
    "located": ("Located neurons", RED),
    "rival": ("Attention's channels", BLUE),
    "null": ("Neurons of a wrong answer", ORANGE),
    "random": ("Matched random neurons", GREY),
}
_PARTS = {"ffn": "All FFNs", "later_ffn": "FFNs above\nthe first", "attention": "Attention"}
_READOUTS: dict[str, tuple[str, Style]] = {
    "answer": ("The fact's answer", {"color": BLUE}),
    "name": ("The subject's name", {"color": ORANGE, "hatch": "////"}),
}
_CURVES: dict[str, tuple[str, Style]] = {
    "transplant": ("Carried to other subjects", {"color": BLUE, "marker": "o"}),
    "erase": ("Erased", {"color": RED, "marker": "s", "linestyle": "--"}),
}
_RANDOM: Style = {"linestyle": ":", "marker": ""}


@themed
def verdict(table: pd.DataFrame, *, hue: str | None = None, ax: Axes | None = None) -> Axes:
    """How zeroing the neurons changes each kind of held-out prompt, from `Verdict.summary`.

    Lines are 95% intervals over facts. A rise of over 100% is cut off, and its size is written beside it.
    """
    table = rows_of(table, "verify(...).summary", "choice", "test", "change")
    table = rows_of(table[table["test"].isin(NAMES)], "verify(...).summary")
    groups = groups_of(table, hue, ["choice", "test"])
    places = [(test, label) for test in NAMES if test in set(table["test"]) for label in groups]
    ax, legend = axes(ax, size=(COLUMN + 0.5, 1.7 + 0.33 * len(places))), {}
    for place, (test, label) in enumerate(places):
        rows = groups[label].set_index("choice")
        rows = rows[(rows["test"] == test) & (rows["n"] > 0)]
        choices = [choice for choice in _CHOICES if choice in rows.index]
        if not choices:
            ax.annotate("missing ", (0, place), ha="right", va="center", color=GREY, style="italic", size=7)
        for n, choice in enumerate(choices):
            row, y = rows.loc[choice], place + 0.21 * (n - (len(choices) - 1) / 2)
            name, colour = _CHOICES[choice]
            (legend[name],) = ax.barh(y, row["change"], 0.2, color=colour)
            ax.hlines(y, row["change_low"], row["change_high"], color=BLACK, linewidth=0.8)
            if row["change"] > 1:
                ax.annotate(f" {row['change']:+.0%}", (1, y), va="center", size=6)
    ax.axvline(0, color=BLACK, linewidth=0.8)
    label_rows(
        ax,
        [
            f"{NAMES[test].capitalize()}\n{label}" if label else fill(NAMES[test].capitalize(), 17)
            for test, label in places
        ],
    )
    ax.set_xlim(-1.02, np.clip(1.1 * table[["change", "change_high"]].fillna(0).max().max(), 0.25, 1))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 5, 10]))
    title = "Effect of zeroing the neurons, on held-out prompts"
    return finish(ax, title, "Change of probability", "", legend)


@themed
def shares(table: pd.DataFrame, *, hue: str | None = None, ax: Axes | None = None) -> Axes:
    """How much of the answer, and of the subject's name, each part carries at the subject, from `ffn_share`.

    Lines are 95% intervals: over facts, or for one fact over its prompts.
    """
    table = rows_of(table, "ffn_share", "readout", "part", "share").dropna(subset="share")
    groups = groups_of(table, hue, ["readout", "part"])
    ax, width = axes(ax, size=(COLUMN, 3.2)), 0.8 / (2 * len(groups))
    for (number, (readout, (_, own))), (place, (rows, style)) in product(
        enumerate(_READOUTS.items()), enumerate(coloured(groups))
    ):
        means = over_facts(rows[rows["readout"] == readout], "share", ["part"])
        means = means.set_index("part").reindex(list(_PARTS))
        x = np.arange(len(_PARTS)) - 0.4 + width * (2 * place + number + 0.5)
        ax.bar(x, means["mean"], width, edgecolor="white", **own | style)
        ax.vlines(x, means["low"], means["high"], color=BLACK, linewidth=0.8)
    ax.axhline(0, color=BLACK, linewidth=0.8)
    ax.set_xticks(range(len(_PARTS)), list(_PARTS.values()), size=8)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    legend = legend_of(groups, {})
    legend |= {
        name: Patch(facecolor=GREY if legend else own["color"], edgecolor="white", hatch=own.get("hatch"))
        for name, own in _READOUTS.values()
    }
    return finish(
        ax, _title("What each part carries at the subject", groups), "", "Share moved by a swap", legend
    )


@themed
def neuron_curves(table: pd.DataFrame, *, hue: str | None = None, ax: Axes | None = None) -> Axes:
    """The share of the answer that `k` neurons carry or erase, on held-out prompts, from `Verdict.curves`.

    Bands are 95% intervals: over facts, or for one fact over its prompts.
    """
    table = rows_of(table, "verify(...).curves", "curve", "choice", "k", "share")
    groups = groups_of(table, hue, ["curve", "choice", "k"])
    ax = axes(ax, size=(COLUMN, 3.2))
    for rows, style in coloured(groups):
        for (curve, choice), own in rows.groupby(["curve", "choice"]):
            kind = _CURVES[str(curve)][1] | (_RANDOM if choice == "random" else {})
            band(ax, over_facts(on_shared_sizes(own), "share", ["k"]), "k", **kind | style)
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    # A share is a ratio, so one fact's band can be vast. The axis follows the lines.
    heights = np.concatenate([[0, 1], *(line.get_ydata() for line in ax.lines)])
    heights = heights[np.isfinite(heights)]
    ax.set_ylim(
        max(ax.get_ylim()[0], heights.min() - 0.25), min(max(ax.get_ylim()[1], 1), 1.5 * heights.max())
    )
    kinds = dict(_CURVES.values()) | {"Matched random": _RANDOM | {"color": GREY}}
    title = _title("What a few neurons carry or erase", groups)
    return finish(ax, title, "Neurons", "Share of the answer", legend_of(groups, kinds))


@themed
def storage(
    share_table: pd.DataFrame, curve_table: pd.DataFrame, *, hue: str | None = None, title: str = ""
) -> Figure:
    """A verdict's evidence in one figure: `shares` beside `neuron_curves`."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(PAGE, 3.4))
    shares(share_table, hue=hue, ax=left)
    neuron_curves(curve_table, hue=hue, ax=right)
    wrap(figure.suptitle(title), PAGE - 0.2)
    return figure


def _title(opening: str, groups: Groups) -> str:
    several = any(rows["fact"].nunique() > 1 for rows in groups.values())
    return titled(opening, groups) if several else f"{opening} (95% intervals)"
