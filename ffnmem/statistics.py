"""Means with bootstrap intervals."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ffnmem.validation import as_list

RESAMPLES, _AT_A_TIME = 2000, 200
ROLES = ("before", "subject_first", "subject_middle", "subject_last", "following", "last", "answer")


def interval(
    values: ArrayLike, statistic: Callable[[np.ndarray], np.ndarray] | None = None, *, seed: int = 0
) -> tuple[float, float, float]:
    """The mean and its 95% percentile bootstrap interval, leaving NaN out. One value has no interval.

    With `statistic`, `values` has columns, and whole rows are resampled. The statistic is a function of the
    columns' means, which lie along its argument's last axis.
    """
    rows = np.asarray(values, dtype=float)
    if statistic is None:
        rows, statistic = np.sort(rows[~np.isnan(rows)])[:, None], lambda means: means[..., 0]
    filled, present = np.nan_to_num(rows), ~np.isnan(rows)

    def of(chosen: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return statistic(filled[chosen].sum(-2) / present[chosen].sum(-2))

    value, rng = float(of(np.arange(len(rows)))), np.random.default_rng(seed)
    if len(rows) < 2 or np.isnan(value):
        return value, np.nan, np.nan
    draws = [
        of(rng.integers(len(rows), size=(_AT_A_TIME, len(rows)))) for _ in range(RESAMPLES // _AT_A_TIME)
    ]
    low, high = np.nanpercentile(draws, [2.5, 97.5])
    return value, float(low), float(high)


def ratio(means: np.ndarray) -> np.ndarray:
    """The first column's mean over the second's, as a `statistic` for `interval`."""
    return means[..., 0] / means[..., 1]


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


def mean_by_role(trace: pd.DataFrame, *, value: str = "effect", by: str | Sequence[str] = ()) -> pd.DataFrame:
    """For each site, role and layer: the `mean` over facts, its 95% interval `low` to `high`, and `n` facts.

    A prompt's tokens of one role are averaged first and a fact's prompts next, so that facts weigh alike.
    `value` names the column that was averaged. Groups `by` are kept apart, and so are the models of a
    `model` column.
    """
    groups = list(dict.fromkeys([*trace.columns.intersection(["model"]), *as_list(by)]))
    keys = [*groups, "site", "role", "layer"]
    if missing := [column for column in (*keys, "fact", "prompt", value) if column not in trace]:
        raise ValueError(f"Expected a table from trace, and this one has no column {missing[0]!r}.")
    prompts = trace.groupby([*keys, "fact", "prompt"], sort=False, dropna=False)[value].mean().reset_index()
    summary = summarise(prompts, value, keys).assign(value=value)
    places = {name: pd.factorize(summary[name])[0] for name in (*groups, "site")}
    order = pd.DataFrame(places).assign(
        role=pd.Index(ROLES).get_indexer(summary["role"]), layer=summary["layer"]
    )
    return summary.loc[order.sort_values(keys).index].reset_index(drop=True)


def share_left(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """`summarise` the share of the answer's probability that an intervention leaves."""
    # Dividing by each fact's own probability would let the least likely facts swamp the mean.
    scale = table.groupby("fact")["prob_before"].mean().mean()
    return summarise(table.assign(left=1 + (table["prob_after"] - table["prob_before"]) / scale), "left", by)


def gain(table: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """`summarise` the rise of the answer's log-probability under an intervention."""
    return summarise(table.assign(gain=table["logprob_after"] - table["logprob_before"]), "gain", by)


def over_facts(table: pd.DataFrame, value: str, by: Sequence[str]) -> pd.DataFrame:
    """`summarise` several facts. One fact's rows keep the intervals that they have."""
    if table["fact"].nunique() > 1:
        return summarise(table, value, by)
    return table.rename(columns={value: "mean"})


def geometric_mean(table: pd.DataFrame, value: str, by: Sequence[str]) -> pd.DataFrame:
    """`summarise` on a log scale, for a value such as a rank that spans orders of magnitude."""
    summary = summarise(table.assign(**{value: np.log(table[value])}), value, by)
    return summary.assign(**{name: np.exp(summary[name]) for name in ("mean", "low", "high")})


def best_units(table: pd.DataFrame, units: list[str], count: int) -> pd.DataFrame:
    """`summarise` the `score` of the `count` units whose mean over facts is highest.

    A unit's scores at several positions are summed. It scores zero in a prompt that has no row for it.
    """
    wordings = table.groupby("fact")["prompt"].nunique()
    shares = table.assign(score=table["score"] / table["fact"].map(wordings))
    sums = shares.groupby(["fact", *units], as_index=False)["score"].sum()
    best = sums.groupby(units)["score"].sum().nlargest(count).index.to_frame(index=False)
    every = best.merge(wordings.index.to_frame(index=False), how="cross").merge(sums, how="left")
    return summarise(every.fillna({"score": 0}), "score", units)


def on_shared_sizes(table: pd.DataFrame) -> pd.DataFrame:
    """A curve's rows at sizes `k` that every fact has, so that all its means are over the same facts.

    A fact with fewer than `k` neurons counts with all that it has, as in its own last row.
    """
    sizes = table.groupby("fact")["k"].agg(set)
    last = sizes.map(max)
    shared = [k for k in sorted(set(table["k"])) if all(k in own for own in sizes[last > k])]
    ends = table["fact"].map(last)
    return pd.concat([table[table["k"] == ends.clip(upper=k)].assign(k=k) for k in shared], ignore_index=True)


def ablation_means(rows: pd.DataFrame) -> pd.DataFrame:
    """`summarise` `prob_after` by `k`. For one fact, `low` and `high` span its random samples instead."""
    if rows["fact"].nunique() > 1:
        return summarise(on_shared_sizes(rows), "prob_after", "k")
    samples = rows.groupby(["k", "sample"])["prob_after"].mean()
    return samples.groupby("k").agg(mean="mean", low="min", high="max").reset_index()
