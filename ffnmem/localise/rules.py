"""Rules that turn one fact's measurements into answers. An interval across a threshold gives "unclear"."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ffnmem.statistics import interval, ratio

# Where a fact has no controls of a kind, prompts that were made for it stand in.
STAND_INS = {"paraphrase": "new_context", "same_relation": "other_subject", "same_answer": "bare_answer"}
OWNERS = {"same_subject": "subject", "same_relation": "relation", "same_answer": "answer"}


@dataclass(frozen=True)
class Thresholds:
    gain: float = math.log(2)
    """The nats by which the subject must raise its answer over other subjects."""
    least_prob: float = 0.001
    """The probability below which an answer is too faint to count as known, or to measure shares of."""
    in_ffn: float = 0.5
    """The share of the answer that the FFNs at the subject must carry."""
    moved: float = 0.25
    """The share of the answer that the name-sparing transplant must move."""
    name_kept: float = 0.5
    """The share of the probability of the peer's name that the name-sparing transplant must leave."""
    least_name: float = 0.02
    """The mean probability below which a model counts as unable to repeat a name."""
    erased: float = 0.5
    """The share of the held-out wordings' probability that zeroing must remove."""
    stopped: float = 0.5
    """The share of a transplanted answer that holding a few heads must remove."""
    least_carried: float = 0.1
    """The share of the answer below which a transplant is too weak to follow."""
    significant: float = 0.05
    """The largest p-value, against random neurons, at which an erasure counts."""
    harmed: float = 0.25
    """The share of their probability that controls may lose and still count as spared."""


LIMITS = Thresholds()


class Estimate(NamedTuple):
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def versus(self, limit: float) -> str:
        """Whether the whole interval lies above the limit, lies below it, or neither."""
        return "yes" if self.low > limit else "no" if self.high <= limit else "unclear"


def share_of(parts: pd.Series, wholes: pd.Series) -> Estimate:
    return Estimate(*interval(np.c_[parts, wholes].astype(float), ratio))


def carried(rows: pd.DataFrame) -> Estimate:
    """The share of the way from the peer's probability to the source's that a transplant goes."""
    return share_of(rows["prob_after"] - rows["prob_before"], rows["prob_source"] - rows["prob_before"])


def removed(rows: pd.DataFrame) -> Estimate:
    return share_of(rows["prob_before"] - rows["prob_after"], rows["prob_before"])


@dataclass(frozen=True)
class Findings:
    """One fact's rows of each table of a `Verdict`."""

    known: pd.Series
    shares: pd.DataFrame
    transplants: pd.DataFrame
    effects: pd.DataFrame
    erasures: pd.DataFrame
    few: int

    @cached_property
    def answers(self) -> dict[str, tuple[str, Estimate]]:
        """Each question's answer and value. A search that finds nothing gives "unclear", never "no"."""
        row, ffn, needed = self.known, self.share("answer", "ffn"), self.needed("transplant", 0.5)
        gain = Estimate(row["gain"], row["gain_low"], row["gain_high"])
        known = "no" if not row["likely"] else "yes" if row["known"] else gain.versus(LIMITS.gain)
        known = "unclear" if (row["copyable"] or self.faint) and known != "no" else known
        known = "unclear" if row.get("may_be_right") else known
        in_ffn = ffn.versus(LIMITS.in_ffn)
        moved, kept = self.moved.low, self.name_kept.low
        # Neurons that held only the name would move as much of the answer as they take from the name.
        spared = moved > LIMITS.moved and kept > LIMITS.name_kept and moved > 1 - kept
        otherwise = "no" if in_ffn == "no" else "unclear"
        label = self.label(known, in_ffn)
        harms = [harm for kind in OWNERS if (harm := self.harm(kind)).value >= 0]
        shared = (
            known == "yes" and self.erased.low > LIMITS.erased and any(h.low > LIMITS.harmed for h in harms)
        )
        own = "yes" if label == "fact-specific" else "no" if shared else otherwise
        return {
            "known": (known, gain),
            "in_ffn": (in_ffn, ffn),
            "beyond_name": ("yes" if spared and in_ffn != "no" else otherwise, self.moved),
            "few_neurons": ("yes" if needed.high <= self.few else otherwise, needed),
            "own_neurons": (own, max(harms, default=Estimate())),
            "routed": (
                "yes" if in_ffn == "yes" and self.stopped().low > LIMITS.stopped else otherwise,
                self.stopped(),
            ),
        }

    @property
    def faint(self) -> bool:
        return bool(self.known["prob"] < LIMITS.least_prob)

    def label(self, known: str, in_ffn: str) -> str:
        """Whose the erasing neurons are. `Verdict.labels` gives the rule in words."""
        if known != "yes":
            return "unknown to the model" if known == "no" else "undecided"
        erased, harms = (
            self.erased.versus(LIMITS.erased),
            {kind: self.harm(kind) for kind in (*OWNERS, "unrelated", "text")},
        )

        def bar(kind: str) -> float:
            """A kind of control owns the neurons only if it loses at least half as much as each other one."""
            others = [harm.value for name, harm in harms.items() if name != kind]
            return max(LIMITS.harmed, np.nan_to_num(others).max() / 2)

        broad = ("unrelated", "text")
        if "no" in (in_ffn, erased) or any(harms[kind].low > bar(kind) for kind in broad):
            return "not localised"
        if (
            erased != "yes"
            or self.p_value > LIMITS.significant
            or any(harms[k].value > bar(k) for k in broad)
        ):
            return "undecided"
        for kind, owner in OWNERS.items():
            if (harmed := harms[kind].versus(bar(kind))) != "no":
                return owner if harmed == "yes" else "undecided"
        return "fact-specific" if harms["unrelated"].versus(bar("unrelated")) == "no" else "undecided"

    def share(self, readout: str, part: str) -> Estimate:
        rows = self.shares[(self.shares["readout"] == readout) & (self.shares["part"] == part)]
        return Estimate(*rows[["share", "low", "high"]].to_numpy(float).ravel())

    @cached_property
    def moved(self) -> Estimate:
        return carried(self.sparing("answer"))

    @cached_property
    def name_kept(self) -> Estimate:
        """The share of the peers' names that survives. A rise counts as zero, so it can't hide a fall."""
        rows = self.sparing("name")
        able = rows["prob_before"].mean() >= LIMITS.least_name
        return (
            share_of(rows[["prob_before", "prob_after"]].min(axis=1), rows["prob_before"])
            if able
            else Estimate()
        )

    def stopped(self, choice: str = "heads") -> Estimate:
        """The share of a transplanted answer that is lost when some heads are held at the answer."""
        rows, found = (self.transplants[self.transplants["choice"] == name] for name in (choice, "found"))
        if not rows["prob_source"].mean() >= LIMITS.least_carried * found["prob_source"].mean():
            return Estimate()
        return share_of(rows["prob_source"] - rows["prob_after"], rows["prob_source"] - rows["prob_before"])

    def sparing(self, readout: str) -> pd.DataFrame:
        rows = self.transplants
        return rows[(rows["choice"] == "sparing") & (rows["readout"] == readout)]

    def needed(self, curve: str, share: float) -> Estimate:
        """The neurons at which a curve reaches a share, interpolated in log k, or else infinity."""
        if curve == "transplant":
            rows = self.transplants[self.transplants["choice"] == "found"]
            parts, wholes = (rows[name] - rows["prob_before"] for name in ("prob_after", "prob_source"))
        else:
            rows = self.erasures[self.erasures["choice"] == "located"]
            parts, wholes = rows["prob_before"] - rows["prob_after"], rows["prob_before"]
        if rows.empty:
            return Estimate()
        grid = rows.assign(part=parts, whole=wholes).pivot_table(["part", "whole"], ["split", "prompt"], "k")
        sizes = grid["part"].columns.to_numpy(float)
        found = interval(np.c_[grid["part"], grid["whole"].iloc[:, 0]], partial(_crossing, sizes, share))
        return Estimate(*(math.inf if size > sizes[-1] * 1.001 else size for size in found))

    def tested(self, test: str, choice: str = "located") -> pd.DataFrame:
        rows = self.effects[self.effects["choice"] == choice]
        return own if len(own := rows[rows["test"] == test]) else rows[rows["test"] == STAND_INS.get(test)]

    @cached_property
    def erased(self) -> Estimate:
        return removed(self.tested("paraphrase"))

    @cached_property
    def p_value(self) -> float:
        """The share of neuron sets, random or located, that lower the answer as far as the located set does.

        Each random set is compared with its split's located set on the same held-out wording.
        """
        random, located = self.tested("paraphrase", "random"), self.tested("paraphrase")
        paired = random.merge(located.drop_duplicates(["split", "prompt"]), on=["split", "prompt"])
        return (1 + (paired["logprob_after_x"] <= paired["logprob_after_y"]).sum()) / (1 + len(paired))

    def harm(self, kind: str) -> Estimate:
        """The share of their probability that controls lose. For the subject, its most harmed fact's."""
        if kind not in self._harms:
            rows = self.tested(kind)
            rows = rows.assign(fall=(rows["prob_before"] - rows["prob_after"]).clip(lower=0))
            groups = [own for _, own in rows.groupby("control")] if kind == "same_subject" else [rows]
            each = [share_of(own["fall"], own["prob_before"]) for own in groups]
            # Take the largest bounds over the facts. The kind then counts as harmed if any one fact clearly
            # is, and as spared only if every fact clearly is.
            low, high = np.array([harm[1:] for harm in each] or [(np.nan, np.nan)]).T
            self._harms[kind] = Estimate(
                max(each, default=Estimate()).value,
                np.fmax.reduce(low),
                np.fmax(high, [h.value for h in each] or np.nan).max(),
            )
        return self._harms[kind]

    @cached_property
    def _harms(self) -> dict[str, Estimate]:
        return {}


def _crossing(sizes: np.ndarray, share: float, means: np.ndarray) -> np.ndarray:
    """Where each curve first reaches the share, or twice the largest size if it doesn't."""
    curves = np.maximum.accumulate(means[..., :-1] / means[..., -1:], axis=-1)
    curves = np.concatenate([curves, np.full_like(curves[..., :1], share)], axis=-1)
    logs, above = np.log([*sizes, 2 * sizes[-1]]), (curves >= share).argmax(-1)[..., None]
    below = np.maximum(above - 1, 0)
    start, end = (np.take_along_axis(curves, index, -1) for index in (below, above))
    way = np.where(above > 0, (share - start) / np.where(end > start, end - start, 1), 0)
    return np.exp(logs[below] + way * (logs[above] - logs[below]))[..., 0]
