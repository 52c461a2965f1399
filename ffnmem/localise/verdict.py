"""What `verify` found: its measurements, the answers that follow from them, and those in words."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ffnmem.localise.rules import STAND_INS, Findings, carried, removed
from ffnmem.localise.sentences import about_many, about_one, overall
from ffnmem.statistics import interval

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
    """The tables that `verify` measured. The answers, the labels and the sentences are computed from them.

    neurons: The neurons that erase each fact when they are zeroed, as from `locate`. They come from the first
        of the three cross-validation splits.
    effects: The effect of changing units on each held-out prompt. `choice` says which units were changed: the
        "located" neurons, "random" sets, the "null" neurons found for a wrong answer, or the "rival" channels
        of attention. `test` says how the prompt relates to the fact, such as "paraphrase" or "same_relation".
    known, shares: The tables of `knows` and `ffn_share`.
    carriers: The first split's neurons for a transplant, best first. A transplant copies the neurons'
        activations at the fact's subject into a prompt about another subject.
    transplants, erasures: The measurements, prompt by prompt, from which `curves` is computed. `transplants`
        also holds those for the "beyond_name" and "routed" questions of `answers`.
    peers: The other subjects that were used, with their answers.
    few: The number of neurons that counts as few.
    """

    neurons: pd.DataFrame
    effects: pd.DataFrame
    known: pd.DataFrame
    shares: pd.DataFrame
    carriers: pd.DataFrame
    transplants: pd.DataFrame
    erasures: pd.DataFrame
    peers: pd.DataFrame
    few: int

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
        """A row for each fact: its `label`, `p_value`, each test's change, the `missing` tests, and counts.

        The label says what the erasing neurons are specific to. It is "not localised" if the FFNs don't carry
        the fact, or if zeroing the neurons erases less than half of the fact or harms unrelated facts or
        text. Otherwise it is "subject", "relation" or "answer", for the first of these kinds of control that
        is harmed, or "fact-specific" if none is. A kind of control counts as harmed if it loses over a
        quarter of its probability, and over half as much as any other kind loses.

        The label is "undecided" if an interval spans a threshold, a needed control is missing, or `p_value`
        is above 0.05. A fact that the model doesn't know is labelled "unknown to the model".

        `carry_50` and `carry_80` are the numbers of neurons needed to carry 50% and 80% of the answer to
        other subjects. `erase_50` and `erase_80` are the numbers needed to erase those shares.
        """
        counts, rows = self.neurons["fact"].value_counts(), []
        for fact, table in self._by_fact.groupby("fact", sort=False):
            change, own = table.set_index(["choice", "test"])["change"], self._findings[str(fact)]
            label = own.label(own.answers["known"][0], own.answers["in_ffn"][0])
            row = {"fact": fact, "label": label, "neurons": counts.get(fact, 0), "p_value": own.p_value}
            row |= {test: _change(change, "located", test) for test in TESTS}
            row |= {
                "null": _change(change, "null", "paraphrase"),
                "wrong_answer": _change(change, "null", "wrong_answer"),
            }
            row["rival"] = _change(change, "rival", "paraphrase")
            row["missing"] = ", ".join(test for test in TESTS if ("located", test) not in change.index)
            for name, curve in (("carry", "transplant"), ("erase", "erase")):
                row |= {f"{name}_{share}": own.needed(curve, share / 100).value for share in (50, 80)}
            rows.append(row | {"name_kept": own.name_kept.value})
        return pd.DataFrame(rows)

    @cached_property
    def answers(self) -> pd.DataFrame:
        """For each fact and `question`: the `answer`, "yes", "no" or "unclear", its `value` and 95% interval.

        known: Does the model know the fact? The value is the subject's gain in nats, as in `knows`.
        in_ffn: Do the FFNs at the subject carry the fact? The value is their share, as in `ffn_share`.
        beyond_name: Do the FFNs carry more than the subject's identity? The value is the share of the answer
            that a transplant moves to other subjects, with neurons chosen to leave those subjects' names
            intact.
        few_neurons: Do at most 0.5% of the neurons carry half of the answer? The value is the number needed.
        own_neurons: Are the erasing neurons specific to this fact? The value is the largest share of
            probability that controls with the same subject, relation or answer lose.
        routed: Do a few heads carry the fact to the answer's position? The value is the share of a
            transplant's effect that is lost when those heads are frozen at their values without the
            transplant.
        """
        rows = [
            (fact, question, answer, *estimate)
            for fact, own in self._findings.items()
            for question, (answer, estimate) in own.answers.items()
        ]
        return pd.DataFrame(rows, columns=["fact", "question", "answer", "value", "low", "high"])

    @property
    def stored(self) -> pd.DataFrame:
        """Each fact's answer to the whole question: `stored` is "yes", "partly", "no" or "unclear"."""
        return pd.DataFrame(
            [(fact, overall(own)) for fact, own in self._findings.items()], columns=["fact", "stored"]
        )

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The `share` of the answer that `k` neurons carry or erase on held-out prompts, with its interval.

        `curve` is "transplant" or "erase". `choice` is "found" for the search's neurons, and "random" for
        matched random ones.
        """
        parts = {
            ("transplant", carried): self.transplants[self.transplants["choice"].isin(["found", "random"])],
            ("erase", removed): self.erasures.replace({"choice": {"located": "found"}}),
        }
        rows = [
            (fact, curve, choice, k, *share(own))
            for (curve, share), table in parts.items()
            for (fact, choice, k), own in table.groupby(["fact", "choice", "k"], sort=False)
        ]
        return pd.DataFrame(rows, columns=["fact", "curve", "choice", "k", "share", "low", "high"])

    @property
    def sentences(self) -> list[str]:
        """The verdict in words. The first sentence answers the question."""
        if len(self._findings) > 1:
            return about_many(list(self._findings.values()), self.answers, self.labels)
        return about_one(next(iter(self._findings.values())), self.labels.iloc[0], self.peers)

    @cached_property
    def _findings(self) -> dict[str, Findings]:
        tables = (self.shares, self.transplants, self.effects, self.erasures)
        groups = [(table[:0], dict(iter(table.groupby("fact")))) for table in tables]
        return {
            row["fact"]: Findings(row, *(own.get(row["fact"], empty) for empty, own in groups), self.few)  # type: ignore[call-arg]
            for _, row in self.known.iterrows()
        }

    @cached_property
    def _by_fact(self) -> pd.DataFrame:
        return pooled(self.effects, ["fact", "choice", "test"])


def _change(changes: pd.Series, choice: str, test: str) -> float:
    """A choice's change in a test, or in its stand-in, or NaN."""
    return changes.get((choice, test), changes.get((choice, STAND_INS.get(test, test)), np.nan))
