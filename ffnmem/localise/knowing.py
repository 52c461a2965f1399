"""Which facts a model knows."""

import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from ffnmem.engine.batches import batches
from ffnmem.engine.reading import ranked_answers
from ffnmem.engine.results import prediction, prompt_table
from ffnmem.engine.variants import Outcome, Variant
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.localise.controls import Relations, control_facts, script_of, settle_controls
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode, encode_fact
from ffnmem.model.scope import isolated
from ffnmem.splitting import seed_for, splits

_OTHER_SUBJECTS = 8
_AT_A_TIME = 256


@dataclass
class _Relation:
    """The answers' tokens, and each subject's answers."""

    tokens: dict[str, tuple[int, ...]] = field(default_factory=dict)
    answers: dict[str | None, set[str]] = field(default_factory=lambda: defaultdict(set))


@splits(prepare=settle_controls)
@isolated
def knows(model: Model, facts: Facts, *, controls: Facts | None = None) -> pd.DataFrame:
    """One row a fact, judged on its first usable prompt.

    A fact is `known` when its answer is `correct`, or when the answer beats both the relation's other answers
    of its length and its own probability under eight other subjects. The relation's other facts are those in
    `controls`, by default the facts given, or the bundled ones for a lone fact; without a `relation`, facts
    share one by their wording. `copyable` marks an answer that can be read off the subject, as in Mexico →
    Mexico City.
    """
    facts = list(dict.fromkeys(as_facts(facts)))
    prompts = [p for fact in facts for p in encode_fact(model, fact)[:1]] or encode(model, facts)
    if skipped := len(facts) - len(prompts):
        logging.getLogger("ffnmem").warning(
            "Skipped %d facts whose every wording has its answer first.", skipped
        )
    relations = _relations(model, facts, control_facts(facts, controls))
    outcomes: list[Outcome] = []
    known: list[bool] = []
    for start in range(0, len(prompts), _AT_A_TIME):
        for batch in batches(model, prompts[start : start + _AT_A_TIME], "Checking what the model knows"):
            own = batch.run(map(Variant, batch.prompts), ranks=True, distribution=True)
            rivals = [
                None if outcome.rank == 1 else _rivals(model, p, outcome, relations[p.fact])
                for p, outcome in zip(batch.prompts, own, strict=True)
            ]
            results = ranked_answers(model, (rival for listed in rivals for rival in listed or ()))
            for outcome, listed in zip(own, rivals, strict=True):
                best = max((results[rival].logprob for rival in listed or ()), default=np.inf)
                known.append(outcome.rank == 1 or outcome.logprob > best)
                outcomes.append(replace(outcome, log_probs=None))
    return prompt_table(
        prompts,
        answer=[prompt.fact.answer for prompt in prompts],
        prob=[outcome.prob for outcome in outcomes],
        rank=[outcome.rank for outcome in outcomes],
        prediction=[prediction(model, outcome) for outcome in outcomes],
        correct=[outcome.rank == 1 for outcome in outcomes],
        known=known,
        copyable=[_copyable(prompt.fact) for prompt in prompts],
    )


def _copyable(fact: Fact) -> bool:
    subject, answer = (fact.subject or "").casefold(), fact.answer.casefold()
    return bool(subject) and (answer in subject or subject in answer)


def _relations(model: Model, facts: list[Fact], peers: list[Fact]) -> dict[Fact, _Relation]:
    """Each fact's relation, as its peers in the same language fill it."""
    names = Relations(peers)

    def key(fact: Fact) -> tuple[str, str]:
        return names.of(fact), fact.language or script_of(fact)

    relations = {key(fact): _Relation() for fact in facts}
    for peer in peers:
        if relation := relations.get(key(peer)):
            relation.answers[peer.subject].add(peer.answer)
            if peer.answer not in relation.tokens:
                with suppress(ValueError):  # an answer that the model can't spell is no rival
                    for prompt in encode_fact(model, peer)[:1]:
                        relation.tokens[peer.answer] = prompt.targets
    return {fact: relations[key(fact)] for fact in facts}


def _rivals(model: Model, prompt: Prompt, outcome: Outcome, relation: _Relation) -> list[Prompt] | None:
    """The prompts that this one has yet to beat, or None if it has lost already or has nothing to beat."""
    fact = prompt.fact
    true = {fact.answer, *relation.answers.get(fact.subject, ())}
    answers = [
        t for answer, t in relation.tokens.items() if len(t) == len(prompt.targets) and answer not in true
    ]
    if not answers or not prompt.subject or outcome.log_probs is None:
        return None
    # A causal model's later tokens depend on the rival's own first, which here gives only an upper bound.
    exact = model.masked or len(prompt.targets) == 1
    by_token = outcome.log_probs.cpu().gather(1, torch.tensor(answers).T)
    ahead = (by_token.sum(0) if exact else by_token[0]) >= outcome.logprob
    if exact and ahead.any():
        return None
    stem = prompt.ids[: prompt.answer[0] + 1]
    rivals = [
        replace(prompt, ids=stem + answers[i][:-1], targets=answers[i]) for i in ahead.nonzero().flatten()
    ]

    subjects = sorted(s for s, own in relation.answers.items() if s is not None and not own & true)
    drawn = np.random.default_rng(seed_for(0, fact.id)).permutation(len(subjects))[:_OTHER_SUBJECTS]
    swapped = [p for i in drawn for p in encode_fact(model, prompt.alone.with_subject(subjects[i]))]
    return rivals + swapped if swapped else None
