"""Figures of a verdict."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ffnmem.plot.inputs import rows_of
from ffnmem.plot.theme import BLUE, GREY, ORANGE, RED, axes, themed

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
