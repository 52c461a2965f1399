"""Dai et al.'s (2022) choice of a fact's knowledge neurons: those that most of its wordings score highly."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable
from numbers import Real

import numpy as np
import pandas as pd
import torch

from ffnmem.attribution.ranking import score_prompts
from ffnmem.attribution.scores import Request
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode
from ffnmem.splitting import splits
from ffnmem.units import WITHOUT_ROWS, for_facts, unit_columns
from ffnmem.validation import check_choice, check_count

THRESHOLDS = {"integrated_gradients": 0.2, "activation": 0.5}
SHARE_STEP, MOST_MOVES = 0.05, 6


def adapts_with(fact: Fact) -> Hashable:
    """Facts with the same key share one adapted threshold. A fact without a relation stands alone."""
    return fact.id if fact.relation is None else (fact.relation, fact.language)


@splits(together=adapts_with)
def knowledge_neurons(
    model: Model,
    facts: Facts,
    *,
    k: int | None = None,
    attribution: str = "integrated_gradients",
    threshold: float | None = None,
    share: float = 0.7,
    min_prompts: int = 3,
    target: tuple[float, float] | None = (2, 5),
    steps: int | None = None,
    tolerance: float | None = None,
) -> pd.DataFrame:
    """Each fact's knowledge neurons, best first and at most `k`. A fact may have none.

    A prompt keeps the neurons that score at least `threshold` times its best, at the answer: by default 0.2
    for integrated gradients, and 0.5 for the paper's baseline, `attribution="activation"`. A fact keeps those
    found in at least `share` of its prompts and in `min_prompts` of them (or all, if it has fewer). `share`
    moves by 0.05, up to six times, until the mean count over a relation's facts lies within `target`.

    `score` is the mean over the prompts that kept the neuron, and `share` is the fraction that did.
    """
    check_choice("attribution", attribution, THRESHOLDS)
    threshold = THRESHOLDS[attribution] if threshold is None else threshold
    _check(k, threshold, share, min_prompts, target)
    request = Request("answer", steps=steps, tolerance=tolerance)
    request.check(attribution)
    facts = list(dict.fromkeys(as_facts(facts)))
    prompts = encode(model, facts)
    found = _found(model, prompts, attribution, request, threshold)

    groups: dict[Hashable, list[str]] = defaultdict(list)
    for fact in dict.fromkeys(prompt.fact for prompt in prompts):
        groups[adapts_with(fact)].append(fact.id)
    keep = pd.Series(False, found.index)
    for ids in groups.values():
        own = found[found["fact"].isin(ids)]
        keep[own.index] = _shared(own, len(ids), share, min_prompts, target)

    found["share"] = found["found"] / found["prompts"]
    found["order"] = found["fact"].map({fact.id: place for place, fact in enumerate(facts)})
    chosen = found[keep].sort_values(["order", "score"], ascending=[True, False])
    chosen = chosen if k is None else chosen.groupby("fact").head(k)
    units = unit_columns(model, "neuron", chosen[["layer", "neuron"]].to_numpy())
    chosen = chosen.assign(**units)[["fact", *units, "score", "share"]]
    chosen = for_facts(chosen.reset_index(drop=True), facts)
    if bare := chosen.attrs.get(WITHOUT_ROWS):
        logging.getLogger("ffnmem").warning(
            "%d of %d facts have no knowledge neurons, such as %r. "
            "Leave them out of the facts that you pass with this table.",
            *(len(bare), len(facts), bare[0]),
        )
    return chosen


def _found(
    model: Model, prompts: list[Prompt], attribution: str, request: Request, threshold: float
) -> pd.DataFrame:
    """For each neuron that some prompt keeps: how many of its fact's `prompts` have `found` it."""
    parts = []
    for prompt, scores in score_prompts(model, prompts, attribution, request):
        score = scores.score[:, 0].cpu()
        layer, neuron = torch.nonzero((score >= threshold * score.max()) & (score > 0), as_tuple=True)
        columns = {"layer": layer, "neuron": neuron, "score": score[layer, neuron].double()}
        parts.append(pd.DataFrame({"fact": str(prompt.fact.id)} | {n: c.numpy() for n, c in columns.items()}))
    by_neuron = pd.concat(parts).groupby(["fact", "layer", "neuron"], as_index=False)["score"]
    found = by_neuron.agg(score="mean", found="size")
    return found.assign(prompts=found["fact"].map(Counter(prompt.fact.id for prompt in prompts)))


def _shared(
    found: pd.DataFrame, n_facts: int, share: float, min_prompts: int, target: tuple[float, float] | None
) -> pd.Series:
    """Which of one relation's candidates enough prompts share."""
    low, high = target or (0, np.inf)
    for _ in range(MOST_MOVES + 1):
        needed = np.maximum(min_prompts, (share * found["prompts"]).round(9))
        kept = found["found"] >= np.minimum(needed, found["prompts"])
        if low <= (mean := kept.sum() / n_facts) <= high:
            break
        share += SHARE_STEP if mean > high else -SHARE_STEP
    return kept


def _check(k: int | None, threshold: float, share: float, min_prompts: int, target: object) -> None:
    if k is not None:
        check_count("k", k)
    check_count("min_prompts", min_prompts)
    for name, value in (("threshold", threshold), ("share", share)):
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}.")
    match target:
        case None:
            return
        case (Real() as low, Real() as high) if low <= high:
            return
    raise ValueError(f"target must be the least and most neurons a fact, such as (2, 5), not {target!r}.")
