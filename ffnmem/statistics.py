"""Means with bootstrap intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import bootstrap

from ffnmem.validation import as_list

RESAMPLES = 2000
ROLES = ("before", "subject_first", "subject_middle", "subject_last", "following", "last", "answer")


def interval(values: ArrayLike, *, seed: int = 0) -> tuple[float, float, float]:
    """The mean and its 95% percentile bootstrap interval, leaving NaN out. One value has no interval."""
    values = np.asarray(values, dtype=float)
    values = np.sort(values[~np.isnan(values)])
    if len(values) < 2:
        return (values[0] if len(values) else np.nan), np.nan, np.nan
    result = bootstrap((values,), np.mean, n_resamples=RESAMPLES, batch=200, method="percentile", rng=seed)
    low, high = result.confidence_interval
    return float(values.mean()), float(low), float(high)


def summarise(
    table: pd.DataFrame, value: str, by: str | Sequence[str], *, over: str = "fact"
) -> pd.DataFrame:
    """For each group `by`: the `mean` over facts, its interval `low` to `high`, and their count `n`."""
    by = as_list(by)
    if missing := [name for name in (value, *by, over) if name not in table]:
        raise ValueError(f"The table has no column {missing[0]!r}.")
    means = table.groupby([*by, over], sort=False, dropna=False)[value].mean().reset_index()
    groups = means.groupby(list(by), sort=False, dropna=False) if by else [((), means)]
    rows = [(*key, *interval(group[value]), group[value].count()) for key, group in groups]
    return pd.DataFrame(rows, columns=[*by, "mean", "low", "high", "n"])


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
