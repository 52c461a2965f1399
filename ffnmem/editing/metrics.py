"""The result of evaluating edits, and its scores with intervals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray

from ffnmem.statistics import interval
from ffnmem.validation import first_few

# The measure that each kind of prompt gives its name to.
_NAMES = {"rewrite": "efficacy", "paraphrase": "paraphrase", "neighbor": "neighborhood"}
_CONSEQUENCES = ("portability", "multi_hop", "reversed")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What edits did: to each of the `prompts`, to the `loss` on ordinary text, and to the `texts` written.

    A prompt's `kind` is "rewrite", "paraphrase", "neighbor", "portability", "multi_hop", "reversed" or
    "earlier", and `answer` is what it should now give.
    """

    prompts: pd.DataFrame
    loss: pd.DataFrame
    texts: pd.DataFrame

    @property
    def failed(self) -> list[str]:
        """The facts on which the edit didn't take: their prompt doesn't get the new answer written."""
        own = self.prompts[self.prompts["kind"] == "rewrite"]
        return own.loc[~own["generated_after"], "fact"].tolist()

    @property
    def lost(self) -> list[str]:
        """The facts of earlier edits that had taken, and whose new answer the model no longer writes."""
        return self.prompts.loc[self.prompts["earlier"] & ~self.prompts["generated_after"], "fact"].tolist()

    @property
    def summary(self) -> pd.DataFrame:
        """Each `measure`, `before` and `after`, with the 95% bootstrap interval of `after` over `n` rewrites.

        Shares are in percent. The measures of generated text come first, and those of teacher forcing next.
        `score` is the harmonic mean of efficacy, paraphrase and neighborhood, and NaN
        if there are no prompts for one of them. `loss` is in nats per token, and its interval is over edits.
        """
        before, after = self._per_rewrite("before"), self._per_rewrite("after")
        three = list(_NAMES.values())
        rows = [(name, before[name].mean(), *interval(after[name]), after[name].count()) for name in after]
        score = ("score", _harmonic(before[three].mean().to_numpy()), *interval(after[three], _harmonic))
        rows.insert(list(after).index("efficacy"), (*score, int(after["efficacy"].count())))
        losses = self.loss["loss_after"]
        rows.append(("loss", self.loss["loss_before"].mean(), *interval(losses), len(losses)))
        return pd.DataFrame(rows, columns=["measure", "before", "after", "low", "high", "n"])

    def _per_rewrite(self, when: str) -> pd.DataFrame:
        table, kind, shares = self.prompts, self.prompts["kind"], {}
        generated = table[f"generated_{when}"].astype(float)
        for own, name in _NAMES.items():
            shares[f"{name}_generated"] = generated.where(kind == own)
        shares["spillover"] = table[f"rival_generated_{when}"].astype(float).where(kind == "neighbor")
        if table["earlier"].any():
            shares["retention"] = generated.where(table["earlier"])
        for name in filter(set(kind).__contains__, _CONSEQUENCES):
            shares[name] = generated.where(kind == name)
        for own, name in _NAMES.items():
            shares[name] = table[f"success_{when}"].astype(float).where(kind == own)
            shares[f"{name}_top"] = (table[f"rank_{when}"] == 1).astype(float).where(kind == own)
            shares[f"{name}_changed"] = (
                (table["changed"] & (when == "after")).astype(float).where(kind == own)
            )
        return 100 * pd.DataFrame(shares).groupby([table["edit"], table["fact"]]).mean()

    @property
    def harmed(self) -> pd.DataFrame:
        """The neighbours' prompts that no longer get their own answer, or that now get the new one."""
        rows = self.prompts[self.prompts["kind"] == "neighbor"]
        forgot = rows["generated_before"] & ~rows["generated_after"]
        return rows[forgot | (rows["rival_generated_after"] & ~rows["rival_generated_before"])]

    def __repr__(self) -> str:
        named = {
            "The edit didn't take for": self.failed,
            "Earlier edits that were lost": self.lost,
            "Neighbours that were harmed": self.harmed["prompt"].tolist(),
        }
        notes = [f"{what}: {first_few(names, 10)}" for what, names in named.items() if names]
        return "\n".join([self.summary.round(3).to_string(index=False), *notes])


def _harmonic(means: Float[ndarray, "*sample measure"]) -> Float[ndarray, "*sample"]:
    with np.errstate(divide="ignore"):
        return means.shape[-1] / (1 / means).sum(-1)
