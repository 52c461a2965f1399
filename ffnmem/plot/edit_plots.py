"""Figures of what edits did."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ffnmem.plot.inputs import rows_of
from ffnmem.plot.theme import BLACK, BLUE, GREEN, GREY, ORANGE, PALETTE, RED, axes, themed
from ffnmem.validation import as_list, check_choice, check_count

_KINDS = {
    "rewrite": ("Edited prompt", BLUE),
    "paraphrase": ("Unseen wording", GREEN),
    "neighbor": ("Neighbour", ORANGE),
    "earlier": ("Earlier edit", BLACK),
    "portability": ("Consequence", RED),
    "multi_hop": ("Multi-hop question", RED),
    "reversed": ("Reversed question", RED),
}
_MEASURES = {
    "efficacy_generated": "Edited prompts",
    "paraphrase_generated": "Unseen wordings",
    "neighborhood_generated": "Neighbours' own answer",
    "spillover": "Spill-over",
    "retention": "Earlier edits",
    "portability": "Portability",
    "multi_hop": "Multi-hop",
    "reversed": "Reversed",
    "score": "Score",
    "efficacy": "Efficacy",
    "paraphrase": "Paraphrase",
    "neighborhood": "Neighbourhood",
    "efficacy_top": "New answer on top",
    "paraphrase_top": "On top in paraphrases",
    "neighborhood_top": "Neighbours correct",
    "neighborhood_changed": "Neighbours' top changed",
}


@themed
def edit_answers(table: pd.DataFrame, *, count: int = 30, ax: Axes | None = None) -> Axes:
    """The wanted answer's probability and the top answer, for the first `count` evaluated `prompts`."""
    table = rows_of(table, "an evaluation's prompts", "kind", "prob_before", "prob_after")
    check_count("count", count)
    rows = table.head(count).reset_index(drop=True)
    ax = axes(ax, size=(7.6, 1.4 + 0.26 * len(rows)))
    ax.hlines(rows.index, rows["prob_before"], rows["prob_after"], color=GREY, linewidth=1, zorder=1)
    ax.scatter(rows["prob_before"], rows.index, facecolor="white", edgecolor=GREY, label="Before")
    for kind, own in rows.groupby("kind", sort=False):
        label, colour = _KINDS[str(kind)]
        ax.scatter(own["prob_after"], own.index, color=colour, s=20, label=f"{label}, after")
    prompts = [" ".join(prompt.split())[-36:] for prompt in rows["prompt"]]
    ax.set_yticks(rows.index, [f"{p} → {a[:16]}" for p, a in zip(prompts, rows["answer"], strict=True)])
    tops = [
        repr(old)[1:-1][:16] + ("" if old == new else f" ⇒ {repr(new)[1:-1][:16]}")
        for old, new in zip(rows["prediction_before"], rows["prediction_after"], strict=True)
    ]
    right = ax.secondary_yaxis("right")
    right.set_yticks(rows.index, tops)
    right.set_ylabel("Top answer")
    ax.set(
        xlim=(-0.03, 1.03), ylim=(len(rows) - 0.5, -0.5), xlabel="Probability of the answer named on the left"
    )
    ax.set_title("The wanted answer before and after the edit", pad=30)
    ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, borderpad=0.1, labelspacing=0.2
    )
    ax.grid(axis="x")
    return ax


@themed
def edit_scores(
    table: pd.DataFrame,
    *,
    by: str | None = None,
    measures: str | Sequence[str] = ("score", "efficacy", "paraphrase", "neighborhood"),
    title: str = "Edits' scores, with 95% intervals",
    ax: Axes | None = None,
) -> Axes:
    """An evaluation's `summary`, or several stacked and told apart by the column `by`.

    If `by` holds numbers, each measure is a curve over them. Otherwise each of its values has its own bars.
    """
    table = rows_of(
        table, "an evaluation's summary", "measure", "after", "low", "high", *([by] if by else [])
    )
    measures = as_list(measures)
    for measure in measures:
        check_choice("measure", measure, _MEASURES)
    if table.duplicated(["measure", *([by] if by else [])]).any():
        raise ValueError("The table stacks several summaries. Give by=, the column that tells them apart.")
    ax = axes(ax, size=(7.2, 3.8))
    labels = table[by] if by else pd.Series("After the edit", table.index)
    if pd.api.types.is_numeric_dtype(labels):
        places = sorted(labels.unique())
        for number, measure in enumerate(measures):
            rows = table[table["measure"] == measure].sort_values(str(by))
            x = np.searchsorted(places, rows[by]) + 0.04 * (number - (len(measures) - 1) / 2)
            ax.errorbar(x, rows["after"], _errors(rows), marker="o", markersize=4, label=_MEASURES[measure])
        ax.set_xticks(range(len(places)), [f"{place:g}" for place in places])
        ax.set_xlabel(str(by).replace("_", " ").capitalize())
    else:
        width = 0.8 / labels.nunique()
        for number, (label, group) in enumerate(table.groupby(labels, sort=False)):
            rows = group.set_index("measure").reindex(list(measures))
            x = np.arange(len(measures)) + width * (number + 0.5) - 0.4
            colour = PALETTE[number % len(PALETTE)]
            ax.bar(x, rows["after"], width, yerr=_errors(rows), color=colour, label=str(label))
        ax.set_xticks(
            range(len(measures)), [_MEASURES[measure].replace(" ", "\n", 1) for measure in measures]
        )
    ax.set(ylim=(-2, 104), ylabel="Percent", title=title)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    ax.grid(axis="y")
    return ax


@themed
def edit_retention(
    table: pd.DataFrame,
    *,
    hue: str | None = None,
    title: str = "Edits that hold, with 95% intervals",
    ax: Axes | None = None,
) -> Axes:
    """The percent of all edits so far that hold after each batch, with a curve for each value of `hue`."""
    table = rows_of(table, "a retention table", "edits", "mean", "low", "high", *([hue] if hue else []))
    ax = axes(ax, size=(7.2, 3.8))
    for number, (label, rows) in enumerate(table.groupby(table[hue] if hue else lambda _: "", sort=False)):
        colour = PALETTE[number % len(PALETTE)]
        ax.plot(rows["edits"], rows["mean"], marker="o", markersize=3, color=colour, label=str(label))
        ax.fill_between(rows["edits"], rows["low"], rows["high"], color=colour, alpha=0.2, linewidth=0)
    ax.set(xlim=(0, None), ylim=(-2, 104), title=title)
    ax.set(xlabel="Edits made so far", ylabel="Percent with the new answer on top")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if hue:
        ax.legend(loc="lower left")
    ax.grid(axis="y")
    return ax


def _errors(rows: pd.DataFrame) -> np.ndarray:
    return np.abs(rows[["low", "high"]].to_numpy().T - rows["after"].to_numpy())
