"""What a neuron fires for in a bank of facts: a label that half of them build and the other half check."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.stats import mannwhitneyu

from ffnmem.engine.batches import batches
from ffnmem.engine.memory import room_for
from ffnmem.engine.reading import every_layer
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Fact
from ffnmem.facts.selection import sample
from ffnmem.model.disk_cache import DiskCache
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode_fact
from ffnmem.units import Pairs

UNEXPLAINED = "unexplained"
MOST_FACTS = 1000
ROLES = ("subject", "answer")
_PHRASES = {"subject": "the subject {}", "relation": "the relation {}", "answer": "facts whose answer is {}"}
# On the facts that didn't build it, a label must rank its own this well, and by no chance.
_LEAST_AUC, _SIGNIFICANT = 0.85, 0.05
_EXAMPLES = 3


def labels(model: Model, pairs: Pairs, bank: Sequence[Fact]) -> pd.DataFrame:
    """For each neuron: its `label`, the `role` at which it holds, what it `follows`, and its held-out `auc`.

    `fires_most` names the facts on which the neuron is highest there, or lowest if its label says so.
    """
    prompts = _prompts(model, bank)
    # Each subject's facts go to the two halves in turn.
    subjects = pd.DataFrame({"subject": [prompt.fact.subject for prompt in prompts]}).groupby("subject")
    building = (subjects.cumcount() + subjects.ngroup()).to_numpy() % 2 == 0
    groups = {
        (field, value): np.array([getattr(p.fact, field) == value for p in prompts])
        for field in _PHRASES
        for value in dict.fromkeys(getattr(p.fact, field) for p in prompts)
        if value
    }
    groups = {
        name: own
        for name, own in groups.items()
        if all(0 < own[h].sum() < h.sum() for h in (building, ~building))
    }
    rows = [_label(own, prompts, groups, building) for own in _activations(model, prompts, pairs)]
    return pd.DataFrame(rows, columns=["label", "role", "follows", "auc", "fires_most"])


def _label(
    activations: Float[ndarray, "fact role"],
    prompts: Sequence[Prompt],
    groups: dict[tuple[str, str], Bool[ndarray, " fact"]],
    building: Bool[ndarray, " fact"],
) -> tuple[str, str, str, float, str]:
    if not groups:
        return UNEXPLAINED, "", "", np.nan, ""
    built, members = activations[building], np.stack(list(groups.values()))[:, building]
    standard, sizes = (built - built.mean(0)) / built.std(0).clip(1e-9), members.sum(1, keepdims=True)
    # A group's mean is shrunk the more, the fewer facts it rests on.
    lifts = members @ standard / (sizes + 1) / (1 - sizes / len(built)) ** 0.5
    group, role = np.unravel_index(np.abs(lifts).argmax(), lifts.shape)
    (field, value), sign = list(groups)[group], np.sign(lifts[group, role])
    own, inside = sign * activations[:, role], groups[field, value]
    ours, others = own[~building & inside], own[~building & ~inside]
    test = mannwhitneyu(ours, others, alternative="greater")
    auc = float(test.statistic / (len(ours) * len(others)))
    most = ", ".join(
        f"{prompts[n].fact.subject} → {prompts[n].fact.answer}" for n in np.argsort(-own)[:_EXAMPLES]
    )
    if not (auc >= _LEAST_AUC and test.pvalue <= _SIGNIFICANT):
        return UNEXPLAINED, ROLES[role], "", auc, most
    verb = "is highest" if sign > 0 else "is lowest"
    where = "at the subject" if ROLES[role] == "subject" else "where the answer is predicted"
    return f"{verb} for {_PHRASES[field].format(value)}, {where}", ROLES[role], field, auc, most


def _prompts(model: Model, bank: Sequence[Fact]) -> list[Prompt]:
    """One wording of each fact, by subject. A causal model's first position says little about its token."""
    prompts = []
    for fact in sample([fact for fact in bank if fact.subject], MOST_FACTS, seed=0):
        with suppress(ValueError):
            wordings = [p for p in encode_fact(model, fact.with_answer(fact.answer)) if p.subject]
            prompts += sorted(wordings, key=lambda prompt: 0 in prompt.subject)[:1]
    return sorted(prompts, key=lambda prompt: str(prompt.fact.subject))


def _activations(model: Model, prompts: Sequence[Prompt], pairs: Pairs) -> Float[ndarray, "neuron fact role"]:
    """Means over each role's tokens. Those of all neurons are cached, unless they are too many."""
    cache, inputs = DiskCache(model), [(p.ids, p.subject, p.answer) for p in prompts]
    layer, neuron = torch.from_numpy(pairs).T
    whole = len(prompts) <= room_for(model, 8 * model.n_layers * model.n_neurons)
    if not prompts:
        return np.zeros((len(pairs), 0, len(ROLES)))
    if not whole or (table := cache.recall("bank", inputs)) is None:
        found = {}
        for batch in batches(model, sorted(prompts, key=len), "Reading the bank of facts"):
            reads = {
                p: [r for own in (p.subject, p.answer[:1]) for r in every_layer(model, own, "neurons")]
                for p in batch.prompts
            }
            outcomes = batch.run((Variant(p, reads=reads[p]) for p in reads), head=False)
            for prompt, outcome in zip(reads, outcomes, strict=True):
                means = torch.stack([x.mean(0) for x in outcome.values]).unflatten(0, (len(ROLES), -1)).cpu()
                found[prompt] = (means if whole else means[:, layer, neuron]).clamp(-6e4, 6e4).half()
        table = torch.stack([found[prompt] for prompt in prompts])
        table = cache.keep("bank", inputs, table) if whole else table
    return (table[:, :, layer, neuron] if whole else table).permute(2, 0, 1).double().numpy()
