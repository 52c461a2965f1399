"""The result of evaluating edits, and its scores with intervals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray

from ffnmem.statistics import interval

# For each kind of prompt: the share that prefer the wanted answer to its rival, and that put it first.
_MEASURES = {
    "rewrite": ("efficacy", "efficacy_top"),
    "paraphrase": ("paraphrase", "paraphrase_top"),
    "neighbor": ("neighborhood", "neighborhood_top"),
}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What edits did: to each of the `prompts`, to the `loss` on ordinary text, and to the `texts` written.

    A prompt's `kind` is "rewrite", "paraphrase" or "neighbor", and `answer` is what it should now give.
    """

    prompts: pd.DataFrame
    loss: pd.DataFrame
    texts: pd.DataFrame

    @property
    def failed(self) -> list[str]:
        """The facts on which the edit didn't take: the new answer is not the top one on their own prompt."""
        own = self.prompts[self.prompts["kind"] == "rewrite"]
        return own.loc[own["rank_after"] > 1, "fact"].tolist()

    @property
    def summary(self) -> pd.DataFrame:
        """Each `measure`, `before` and `after`, with the 95% bootstrap interval of `after` over `n` rewrites.

        Shares are in percent. `score` is the harmonic mean of efficacy, paraphrase and neighborhood, and NaN
        if there are no prompts for one of them. `loss` is in nats per token, and its interval is over edits.
        """
        before, after = self._per_rewrite("before"), self._per_rewrite("after")
        three = [names[0] for names in _MEASURES.values()]
        rows = [
            (
                "score",
                _harmonic(before[three].mean().to_numpy()),
                *interval(after[three], _harmonic),
                len(after),
            )
        ]
        rows += [(name, before[name].mean(), *interval(after[name]), after[name].count()) for name in after]
        losses = self.loss["loss_after"]
        rows.append(("loss", self.loss["loss_before"].mean(), *interval(losses), len(losses)))
        return pd.DataFrame(rows, columns=["measure", "before", "after", "low", "high", "n"])

    def _per_rewrite(self, when: str) -> pd.DataFrame:
        table, shares = self.prompts, {}
        for kind, (preferred, top) in _MEASURES.items():
            own = table["kind"] == kind
            shares[preferred] = table[f"success_{when}"].astype(float).where(own)
            shares[top] = (table[f"rank_{when}"] == 1).astype(float).where(own)
            shares[f"{preferred}_changed"] = (table["changed"] & (when == "after")).astype(float).where(own)
        return 100 * pd.DataFrame(shares).groupby([table["edit"], table["fact"]]).mean()

    def __repr__(self) -> str:
        failed = f"\nThe edit didn't take for: {', '.join(self.failed)}" if self.failed else ""
        return self.summary.round(3).to_string(index=False) + failed


def _harmonic(means: Float[ndarray, "*sample measure"]) -> Float[ndarray, "*sample"]:
    with np.errstate(divide="ignore"):
        return means.shape[-1] / (1 / means).sum(-1)
