"""Labels that say what a neuron fires for in a bank of facts, each checked on held-out facts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.stats import hypergeom, mannwhitneyu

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
_PHRASES = {
    ("subject", "topic"): "subjects tied to {}",
    ("subject", "token"): "subjects with the token “{}”",
    ("subject", "relation"): "subjects of the relation {}",
    ("answer", "topic"): "facts about subjects tied to {}",
    ("answer", "relation"): "facts of the relation {}",
    ("answer", "answer"): "facts whose answer is {}",
}
# "Fires for" a group needs this AUC, and "fires mostly for" needs this share of the items on which the neuron
# fires to be in the group. On the held-out half, both also need this significance level.
_LEAST_AUC, _LEAST_PRECISION, _SIGNIFICANT = 0.85, 0.85, 0.05
# A neuron fires where it is this share of the way from its median to its largest activation.
_FIRES = 0.2
# A neuron is off where its activation is below this share of its largest.
_OFF = 0.1
# A label that names a single subject needs this many times the response to any other subject.
_TIMES_ANY_OTHER = 2
_EXAMPLES, _BORROWED_WORDINGS = 3, 4

Trait = tuple[str, str]
Values = Float[ndarray, " item"]
Chosen = Bool[ndarray, " item"]


class Label(NamedTuple):
    label: str
    role: str
    follows: str
    auc: float
    fires_most: str


@dataclass(frozen=True)
class _Group:
    """The items that share a trait, and the half of all items on which the label is chosen."""

    trait: Trait
    members: Chosen
    choosing: Chosen


@dataclass(frozen=True)
class _Items:
    """What is compared at one role: subjects at the subject's tokens, and facts at the answer's place.

    `rows` holds the indices of each item's prompts. If a fact is being explained, `own` is its item.
    """

    role: str
    names: list[str]
    rows: list[list[int]]
    groups: list[_Group]
    own: int | None


def labels(
    model: Model, pairs: Pairs, bank: Sequence[Fact], roles: Sequence[str], about: Prompt | None = None
) -> pd.DataFrame:
    """For each neuron: its `label`, the `role` at which it holds, what it `follows`, and its held-out `auc`.

    `roles` gives the place at which each neuron is read: "subject", "answer", or anything else for both.
    With `about`, a label must also say what the neuron does on that prompt's fact. `fires_most` names the
    subjects or facts on which the neuron is highest, or lowest if its label says that it is negative.
    """
    prompts = _prompts(model, bank)
    if not prompts:
        return pd.DataFrame([Label(UNEXPLAINED, "", "", np.nan, "")] * len(pairs))
    borrowed = _borrowed(model, prompts, about) if about else []
    extra = [*borrowed, about] if about else []
    activations = np.concatenate([_cached(model, prompts, pairs), _read(model, extra, pairs)], axis=1)
    items = [_subjects(prompts, borrowed, about), _facts(prompts, len(borrowed), about)]
    # An ungated neuron has no negative side to speak of.
    signs = (1, -1) if model.network.gated else (1,)
    return pd.DataFrame(
        _label(own, [i for i in items if role not in ROLES or i.role == role], signs)
        for own, role in zip(activations, roles, strict=True)
    )


def _label(activations: Float[ndarray, "prompt role"], sides: list[_Items], signs: Sequence[int]) -> Label:
    """Label a neuron by the first group of items for which "it fires for this group" holds on held-out items.

    Groups are tried in the order of their p-values on the choosing half of the items. To correct for multiple
    tests, the k-th group gets 1/(k(k + 1)) of the significance level, and these shares sum to 1.
    """
    views = [
        (
            items,
            sign,
            np.array([sign * activations[own, ROLES.index(items.role)].mean() for own in items.rows]),
        )
        for items in sides
        for sign in signs
    ]
    fitting = [(group, view) for view in views for group in _fitting(view[0], view[2])]
    for adverb, test in (("", _ranks_first), ("mostly ", _holds_most)):
        chosen = [test(view[2], group.members, group.choosing) for group, view in fitting]
        best_first = [fitting[n] for n in np.argsort(chosen, kind="stable") if chosen[n] < 1]
        for tried, (group, (items, sign, values)) in enumerate(best_first, 1):
            if test(values, group.members, ~group.choosing) > _SIGNIFICANT / (tried * (tried + 1)):
                continue
            field, value = group.trait
            off = "is off for this subject, but " * (items.own is not None and not group.members[items.own])
            text = f"{off}{_verb(sign)} {adverb}for {_PHRASES[items.role, field].format(value)}"
            auc = _auc(values, group.members, ~group.choosing)
            return Label(text, items.role, field, auc, _highest(items, values))
    for items, sign, values in views:
        best, *others = np.argsort(-values).tolist()
        if items.role == "subject" and others and items.own in (None, best) and len(items.rows[best]) > 1:
            usual, weakest = (
                np.median(np.delete(values, best)),
                (sign * activations[items.rows[best], 0]).min(),
            )
            if weakest > 0 and weakest - usual > _TIMES_ANY_OTHER * (values[others[0]] - usual):
                text = f"{_verb(sign)} for {items.names[best]} far more than for {len(others)} other subjects"
                return Label(text, "subject", "subject", 1.0, _highest(items, values))
    items, _, values = views[0]
    return Label(UNEXPLAINED, items.role, "", np.nan, _highest(items, values))


def _fitting(items: _Items, values: Values) -> Iterator[_Group]:
    """The groups that hold the choosing half's top item, and that say what the neuron does on the fact.

    Either the fact is in the group and the neuron fires for it, or the neuron is off there: a transplant also
    works by silencing neurons.
    """
    response = _response(values)
    for group in items.groups:
        if items.own is None:
            fits = True
        elif group.members[items.own]:
            fits = response[items.own] >= _FIRES
        else:
            off = abs(values[items.own]) < _OFF * values.max()
            fits = off and (items.role, group.trait[0]) == ("subject", "topic")
        if fits and group.members[group.choosing][values[group.choosing].argmax()]:
            yield group


def _ranks_first(values: Values, members: Chosen, half: Chosen) -> float:
    """The Mann-Whitney p-value of "it fires for this group", or 1 if the effect is too small."""
    inside, outside = values[half & members], values[half & ~members]
    if _auc(values, members, half) < _LEAST_AUC or _response(values)[half & members].mean() < _FIRES:
        return 1
    return float(mannwhitneyu(inside, outside, alternative="greater").pvalue)


def _holds_most(values: Values, members: Chosen, half: Chosen) -> float:
    """The hypergeometric p-value of "where it fires, it is mostly for this group", or 1 if too few are."""
    firing = half & (_response(values) >= _FIRES)
    hits = (firing & members).sum()
    if not hits or hits < _LEAST_PRECISION * firing.sum():
        return 1
    return float(hypergeom.sf(hits - 1, half.sum(), (half & members).sum(), firing.sum()))


def _auc(values: Values, members: Chosen, half: Chosen) -> float:
    return float(np.sign(values[half & members, None] - values[half & ~members]).mean() + 1) / 2


def _response(values: Values) -> Values:
    """Activations on a scale on which the median is 0 and the largest is 1."""
    usual = np.median(values)
    return (values - usual) / max(values.max() - usual, 1e-9)


def _verb(sign: int) -> str:
    return "fires" if sign > 0 else "goes negative"


def _highest(items: _Items, values: Values) -> str:
    return ", ".join(items.names[n] for n in np.argsort(-values)[:_EXAMPLES])


def _topics(prompts: Sequence[Prompt], about: Prompt | None) -> dict[str | None, set[Trait]]:
    """A subject is tied to itself, to its facts' answers, and to those answers' own broader answers.

    So Goethe is tied to Germany, and through Germany to Europe, but not to Berlin.
    """
    topics: dict[str | None, set[Trait]] = defaultdict(set)
    for fact in (prompt.fact for prompt in (*prompts, about) if prompt):
        topics[fact.subject] |= {("topic", name) for name in (fact.subject, fact.answer) if name}
    sizes = Counter(topic for own in topics.values() for topic in own)
    return {
        subject: own | {far for near in own for far in topics.get(near[1], ()) if sizes[far] > sizes[near]}
        for subject, own in topics.items()
    }


def _subjects(prompts: Sequence[Prompt], borrowed: Sequence[Prompt], about: Prompt | None) -> _Items:
    traits, rows = _topics(prompts, about), defaultdict(list)
    for number, prompt in enumerate((*prompts, *borrowed)):
        name = str(prompt.fact.subject)
        rows[name].append(number)
        traits[name] |= {("token", token) for p in prompt.subject if (token := prompt.tokens[p].strip())}
        if number < len(prompts) and prompt.fact.relation:
            traits[name].add(("relation", prompt.fact.relation))
    names = list(rows)
    if about and about.fact.subject not in rows:  # A fact without a subject gets no label there.
        return _Items("subject", names, list(rows.values()), [], len(names))
    own = names.index(str(about.fact.subject)) if about else None
    return _Items("subject", names, list(rows.values()), _groups([traits[n] for n in names], names, own), own)


def _facts(prompts: Sequence[Prompt], skipped: int, about: Prompt | None) -> _Items:
    topics, facts = _topics(prompts, about), [prompt.fact for prompt in (*prompts, about) if prompt]
    rows = [[n + skipped * (n == len(prompts))] for n in range(len(facts))]
    traits = [
        topics[f.subject] | {(name, own) for name in ("relation", "answer") if (own := getattr(f, name))}
        for f in facts
    ]
    own = len(prompts) if about else None
    names = [f"{fact.subject or fact.prompts[0]} → {fact.answer}" for fact in facts]
    return _Items("answer", names, rows, _groups(traits, [str(fact.subject) for fact in facts], own), own)


def _groups(traits: Sequence[set[Trait]], subjects: Sequence[str], own: int | None) -> list[_Group]:
    """Each group's subjects go to the two halves in turn, so that the held-out half has only new subjects.

    The fact that is being explained is in the choosing half, because the neurons were found on it.
    """
    order = list(dict.fromkeys(subjects if own is None else [subjects[own], *subjects]))
    groups = []
    for trait in sorted(set().union(*traits)):
        members = np.array([trait in item for item in traits])
        inside = {subject for subject, member in zip(subjects, members, strict=True) if member}
        first = {*[s for s in order if s in inside][::2], *[s for s in order[::2] if s not in inside]}
        choosing = np.array([subject in first for subject in subjects])
        if all((half & side).any() for half in (choosing, ~choosing) for side in (members, ~members)):
            groups.append(_Group(trait, members, choosing))
    return groups


def _prompts(model: Model, bank: Sequence[Fact]) -> list[Prompt]:
    """One wording of each fact, sorted by subject.

    Wordings that open with the subject come last, since a causal model's first position is nearly the same
    for any token.
    """
    prompts = []
    for fact in sample([fact for fact in bank if fact.subject], MOST_FACTS, seed=0):
        with suppress(ValueError):
            wordings = [p for p in encode_fact(model, fact.with_answer(fact.answer)) if p.subject]
            prompts += sorted(wordings, key=lambda prompt: 0 in prompt.subject)[:1]
    return sorted(prompts, key=lambda prompt: str(prompt.fact.subject))


def _borrowed(model: Model, prompts: Sequence[Prompt], about: Prompt) -> list[Prompt]:
    """A few of the bank's wordings asked of the fact's subject, so that only the subject differs."""
    borrowed: list[Prompt] = []
    if subject := about.fact.subject:
        others = {p.fact.relation or p.fact.id: p for p in prompts if p.fact.subject != subject}
        for prompt in list(others.values())[:_BORROWED_WORDINGS]:
            with suppress(ValueError):  # a longer subject may not fit
                borrowed += encode_fact(model, prompt.alone.with_subject(subject))
    return borrowed


def _cached(model: Model, prompts: Sequence[Prompt], pairs: Pairs) -> Float[ndarray, "neuron prompt role"]:
    """Like `_read`, but all neurons' activations are kept on disk, if they fit in memory."""
    if len(prompts) > room_for(model, 8 * model.n_layers * model.n_neurons):
        return _read(model, prompts, pairs)
    cache, inputs = DiskCache(model), ["peaks", *((p.ids, p.subject, p.answer) for p in prompts)]
    if (table := cache.recall("bank", inputs)) is None:
        found = dict(_peaks(model, prompts))
        table = cache.keep("bank", inputs, torch.stack([found[prompt] for prompt in prompts]))
    return table[:, :, pairs[:, 0], pairs[:, 1]].permute(2, 0, 1).double().numpy()


def _read(model: Model, prompts: Sequence[Prompt], pairs: Pairs) -> Float[ndarray, "neuron prompt role"]:
    found = {p: own[:, pairs[:, 0], pairs[:, 1]].double().numpy() for p, own in _peaks(model, prompts)}
    return np.array([found[p] for p in prompts]).reshape(-1, len(ROLES), len(pairs)).transpose(2, 0, 1)


def _peaks(model: Model, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, torch.Tensor]]:
    """Each neuron's largest activation, by size, over each role's tokens. A mean would dilute long names."""
    for batch in batches(model, sorted(dict.fromkeys(prompts), key=len), "Reading the bank of facts"):
        reads = {
            p: [
                r for own in (p.subject or p.answer, p.answer[:1]) for r in every_layer(model, own, "neurons")
            ]
            for p in batch.prompts
        }
        outcomes = batch.run((Variant(p, reads=reads[p]) for p in reads), head=False)
        for prompt, outcome in zip(reads, outcomes, strict=True):
            peaks = torch.stack([x.gather(0, x.abs().argmax(0, keepdim=True))[0] for x in outcome.values])
            yield prompt, peaks.unflatten(0, (len(ROLES), -1)).cpu().clamp(-6e4, 6e4).half()
