"""What `verify` found: effects, their summary over facts, and a label for each fact."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ffnmem.localise.sentences import about_many, about_one
from ffnmem.statistics import interval

# The rule that labels a fact; see `Verdict.labels`.
ERASED, SIGNIFICANT, SPARED = 0.5, 0.05, 0.25
# Where a fact has nothing for a test, made-up prompts of a weaker kind stand in.
STAND_INS = {"paraphrase": "new_context", "same_relation": "other_subject", "same_answer": "bare_answer"}
TESTS = ["paraphrase", "same_relation", "same_answer", "same_subject", "unrelated", "text"]
PATCHES = ["patch_subject", "patch_answer", "patch_other_facts"]


def pooled(effects: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """For each group of rows, its changes of probability as shares of its summed probability before.

    `change` is signed, `abs_change` adds up sizes, and `harm` only the falls. `loss` is the mean fall of the
    log-probability in nats, `rank_change` the mean rise of the rank, and `changed` the share of top answers.
    """
    # Probabilities are rescaled within each group, since those of long answers underflow.
    top = effects.groupby(by, sort=False)["logprob_before"].transform("max")
    before, after = (
        np.exp((effects[f"logprob_{when}"] - top).clip(upper=700)) for when in ("before", "after")
    )
    parts = effects[[*by, "changed"]].assign(
        before=before,
        change=after - before,
        abs_change=(after - before).abs(),
        harm=(before - after).clip(lower=0),
        loss=effects["logprob_before"] - effects["logprob_after"],
        rank_change=effects["rank_after"] - effects["rank_before"],
    )
    means = parts.groupby(by, sort=False).mean()
    shares = ["change", "abs_change", "harm"]
    means[shares] = means[shares].div(means.pop("before"), axis=0)
    return means.reset_index()


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """`neurons` as from `locate`, `known` as from `knows`, and `effects` for each prompt that judged.

    In `effects`, `choice` says whose units were changed: the "located" neurons, "random" sets, the "null"
    neurons of a wrong answer, or the "rival" channels of attention. `test` says what the prompt is to the
    fact.
    """

    neurons: pd.DataFrame
    effects: pd.DataFrame
    known: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(self.sentences)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """For each choice and test, means over its `n` facts, with 95% bootstrap intervals.

        A test that no fact could be given has `n` 0 and no figures.
        """
        groups = dict(iter(self._by_fact.groupby(["choice", "test"], sort=False)))
        rows = []
        for key in dict.fromkeys([*(("located", test) for test in (*TESTS, *PATCHES)), *groups]):
            own = groups.get(key, self._by_fact[:0])
            row = {"choice": key[0], "test": key[1], "n": len(own)}
            for name in ("change", "abs_change", "loss"):
                row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval(own[name]), strict=True))
            rows.append(row | own[["rank_change", "changed"]].mean().to_dict())
        return pd.DataFrame(rows)

    @cached_property
    def labels(self) -> pd.DataFrame:
        """A row for each fact: its `label`, `p_value`, each test's change, and the `missing` tests.

        A known fact is "not localised" unless its unseen wordings lose half their probability, with p ≤ 0.05
        and twice what the null neurons take, and unrelated facts and text are spared. Spared means that falls
        add up to at most a quarter of the probability. If the same answer or the same relation isn't spared,
        the label is "answer" or "relation", whichever is harmed more. Otherwise it is "fact-specific" if the
        subject's other facts are spared, and "subject" if not.

        A test that couldn't be formed is not passed: for want of the subject's other facts the label is
        "subject", and for want of any other it is "undecided".
        """
        chance = pooled(self.effects[self.effects["choice"] == "random"], ["fact", "sample"]).groupby("fact")
        known, counts = self.known.set_index("fact")["known"], self.neurons["fact"].value_counts()
        rows = []
        for fact, table in self._by_fact.groupby("fact", sort=False):
            own = table.set_index(["choice", "test"])
            change, harm = (_by_test(own[column], "located") for column in ("change", "harm"))
            random = chance.get_group(fact)["change"]
            p_value = (1 + (random <= change["paraphrase"]).sum()) / (1 + len(random))
            null, rival = (_by_test(own["change"], choice)["paraphrase"] for choice in ("null", "rival"))
            localised = p_value <= SIGNIFICANT and change["paraphrase"] <= min(
                -ERASED, 2 * np.nan_to_num(null)
            )
            missing = [test for test in TESTS if ("located", test) not in own.index]
            missing += ["null"] if np.isnan(null) else []
            rivals = {
                "null": null,
                "wrong_answer": own["change"].get(("null", "wrong_answer"), np.nan),
                "rival": rival,
            }
            label = _label(harm, localised, not np.isnan(null)) if known[fact] else "unknown to the model"
            about = {"fact": fact, "label": label, "neurons": counts.get(fact, 0), "p_value": p_value}
            rows.append(about | change | rivals | {"missing": ", ".join(missing)})
        return pd.DataFrame(rows)

    @property
    def sentences(self) -> list[str]:
        """The verdict in words."""
        if len(self.labels) == 1:
            return about_one(self.labels.iloc[0], self.summary)
        return about_many(self.labels, self.summary)

    @cached_property
    def _by_fact(self) -> pd.DataFrame:
        return pooled(self.effects, ["fact", "choice", "test"])


def _by_test(values: pd.Series, choice: str) -> dict[str, float]:
    """A choice's figure for each test, or for its stand-in, or NaN."""
    return {t: values.get((choice, t), values.get((choice, STAND_INS.get(t, t)), np.nan)) for t in TESTS}


def _label(harm: dict[str, float], localised: bool, has_null: bool) -> str:
    if not localised or harm["unrelated"] > SPARED or harm["text"] > SPARED:
        return "not localised"
    shared = {"answer": harm["same_answer"], "relation": harm["same_relation"]}
    if harmed := [label for label, size in shared.items() if size > SPARED]:
        return max(harmed, key=shared.__getitem__)
    if np.isnan(list(shared.values())).any():
        return "undecided"
    if not harm["same_subject"] <= SPARED:
        return "subject"
    return "fact-specific" if has_null and not np.isnan(harm["unrelated"]) else "undecided"
