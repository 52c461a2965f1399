"""Figures of a verdict."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ffnmem.plot.inputs import rows_of
from ffnmem.plot.theme import BLUE, GREY, ORANGE, RED, axes, themed
from ffnmem.statistics import over_facts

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


@themed
def verdict(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each test's change of probability, from `Verdict.summary`. Lines are 95% intervals over facts."""
    table = rows_of(table, "verify(...).summary", "choice", "test", "change")
    tests = [test for test in NAMES if test in set(table["test"])]
    ax = axes(ax, size=(6.6, 1.5 + 0.42 * len(tests)))
    for place, test in enumerate(tests):
        rows = table[(table["test"] == test) & (table["n"] > 0)].set_index("choice")
        choices = [choice for choice in _CHOICES if choice in rows.index]
        if not choices:
            ax.annotate(" missing", (0, place), va="center", color=GREY, style="italic")
        for n, choice in enumerate(choices):
            row, y = rows.loc[choice], place + 0.2 * (n - (len(choices) - 1) / 2)
            ax.barh(y, row["change"], 0.19, color=_CHOICES[choice][1], label=_CHOICES[choice][0])
            ax.hlines(y, row["change_low"], row["change_high"], color="black", linewidth=0.8)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(range(len(tests)), [NAMES[test].capitalize() for test in tests])
    shown = table.loc[table["test"].isin(tests), ["change", "change_high"]].max().max()
    ax.set(xlim=(-1.02, np.clip(1.1 * shown, 0.25, 1)), ylim=(len(tests) - 0.5, -0.6))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Change of probability", title="Effect of zeroing the neurons, on held-out prompts")
    entries = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    ax.legend(entries.values(), entries.keys(), loc="lower left")
    return ax


_PARTS = {"ffn": "All FFNs", "later_ffn": "FFNs above\nthe first", "attention": "Attention"}
_READOUTS = {"answer": ("The fact's answer", BLUE), "name": ("The subject's name", ORANGE)}
_CURVES = {"transplant": ("Carried to other subjects", BLUE), "erase": ("Erased", RED)}


@themed
def shares(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """What each part carries at the subject, from `ffn_share`. Several facts give their mean."""
    table = rows_of(table, "ffn_share", "readout", "part", "share").dropna(subset="share")
    ax = axes(ax, size=(4.2, 3.2))
    for number, (readout, (label, colour)) in enumerate(_READOUTS.items()):
        if len(own := table[table["readout"] == readout]):
            rows = over_facts(own, "share", ["part"]).set_index("part").reindex(list(_PARTS))
            x = np.arange(len(rows)) + 0.38 * (number - 0.5)
            ax.bar(x, rows["mean"], 0.36, color=colour, label=label)
            ax.vlines(x, rows["low"], rows["high"], color="black", linewidth=0.8)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set_xticks(range(len(_PARTS)), list(_PARTS.values()))
    ax.set_ylim(top=max(1.35, 1.25 * ax.get_ylim()[1]))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(ylabel="Share moved by a swap (95% interval)", title="What each part carries at the subject")
    if len(table):
        ax.legend(loc="upper right")
    return ax


@themed
def neuron_curves(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """What `k` neurons carry and erase, from `Verdict.curves`. Several facts give their mean."""
    table = rows_of(table, "verify(...).curves", "curve", "choice", "k", "share")
    ax = axes(ax, size=(4.2, 3.2))
    for (curve, choice), own in table.groupby(["curve", "choice"]):
        rows, (label, colour) = over_facts(own, "share", ["k"]).sort_values("k"), _CURVES[str(curve)]
        if choice == "random":
            ax.plot(rows["k"], rows["mean"], ":", color=colour)
        else:
            ax.plot(rows["k"], rows["mean"], marker="o", markersize=3, color=colour, label=label)
            ax.fill_between(rows["k"], rows["low"], rows["high"], color=colour, alpha=0.18, linewidth=0)
    ax.plot([], [], ":", color=GREY, label="Matched random neurons")
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylim(max(ax.get_ylim()[0], -0.25), max(1.6, min(1.4 * table["share"].max(), 2.5)))
    ax.set(xlabel="Neurons", ylabel="Share of the answer (95% interval)", title="On held-out prompts")
    ax.legend(loc="upper left")
    return ax


@themed
def storage(share_table: pd.DataFrame, curve_table: pd.DataFrame, *, title: str = "") -> Figure:
    """A verdict's evidence in one figure: `shares` beside `neuron_curves`."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.6, 3.3))
    shares(share_table, ax=left)
    neuron_curves(curve_table, ax=right)
    figure.suptitle(title)
    return figure
