"""Average traces over facts."""

import pandas as pd

from ffnmem.evidence.statistics import summarise

ROLES = ("before", "subject_first", "subject_middle", "subject_last", "following", "last", "answer")


def mean_by_role(trace: pd.DataFrame, *, value: str = "effect") -> pd.DataFrame:
    """For each site, role and layer: the `mean` over facts, its 95% interval `low` to `high`, and `n` facts.

    A prompt's tokens of one role are averaged first and a fact's prompts next, so that facts weigh alike.
    `value` names the column that was averaged.
    """
    keys = ["site", "role", "layer"]
    if missing := [column for column in (*keys, "fact", "prompt", value) if column not in trace]:
        raise ValueError(f"Expected a table from trace, and this one has no column {missing[0]!r}.")
    prompts = trace.groupby([*keys, "fact", "prompt"], sort=False)[value].mean().reset_index()
    order = {name: n for n, name in enumerate([*prompts["site"].unique(), *ROLES])}
    summary = summarise(prompts, value, keys).assign(value=value)
    return summary.sort_values(
        keys, key=lambda c: c if c.name == "layer" else c.map(order), ignore_index=True
    )
