"""`verify`: choose a fact's neurons on half of the evidence, and judge them on the other half."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ffnmem.engine.batches import Batch, run
from ffnmem.engine.reading import read_site
from ffnmem.engine.variants import Variant, change_units
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.localise.chance import matched_random
from ffnmem.localise.controls import (
    CHOOSING,
    JUDGING,
    Controls,
    Pool,
    control_facts,
    script_of,
    settle_controls,
)
from ffnmem.localise.gates import CleanGates, zeroing
from ffnmem.localise.knowing import knows
from ffnmem.localise.locating import FACTS_AT_A_TIME, blocks, neuron_table, selector
from ffnmem.localise.specific import Choice, Target
from ffnmem.localise.verdict import Verdict
from ffnmem.model.alignment import matching
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.places import At
from ffnmem.model.prompts import Passage, Prompt, encode_fact, excerpts
from ffnmem.model.scope import isolated
from ffnmem.splitting import seed_for, splits
from ffnmem.validation import check_repeats

WORDINGS_A_HALF, OTHER_SUBJECTS, TEXTS, TEXT_TOKENS = 4, 3, 4, 64
_LEAD_INS = {"en": ["Here is a fact. ", "We looked it up. "], "zh": ["众所周知，", "我们查过资料。"]}


@dataclass(frozen=True)
class Halves:
    """What chooses a fact's neurons, and the prompts that judge them, by test."""

    fact: Fact
    choosing: Target
    unseen: Controls
    controls: Controls


@dataclass(frozen=True)
class Trial:
    """A changed run, with whose units it changes and what it tests."""

    choice: str
    test: str
    variant: Variant
    sample: int = 0


def halve(pool: Pool, wordings: Sequence[Prompt]) -> Halves:
    fact, choosing = wordings[0].fact, _distinct(wordings)[::2][:WORDINGS_A_HALF]
    unseen = unseen_wordings(pool.model, wordings)
    target = Target(choosing, pool.controls(fact, choosing, CHOOSING))
    return Halves(fact, target, unseen, pool.controls(fact, _joined(unseen), JUDGING))


def unseen_wordings(model: Model, wordings: Sequence[Prompt]) -> Controls:
    """Every second wording. A lone one is judged after lead-ins instead, which is a weaker test."""
    if paraphrases := _distinct(wordings)[1::2][:WORDINGS_A_HALF]:
        return {"paraphrase": paraphrases}
    alone = wordings[0].alone
    led = [replace(alone, prompt=lead_in + alone.prompt) for lead_in in _LEAD_INS[script_of(alone)]]
    return {"new_context": [prompt for each in led for prompt in encode_fact(model, each)]}


def _distinct(wordings: Sequence[Prompt]) -> list[Prompt]:
    """Wordings that differ only after the answer are one input to a causal model."""
    return list({prompt.ids: prompt for prompt in wordings}.values())


@splits(prepare=settle_controls, fewest=FACTS_AT_A_TIME)
@isolated
def verify(
    model: Model,
    facts: Facts,
    *,
    method: str = "specific",
    k: int = 50,
    controls: Facts | None = None,
    seed: int = 0,
    samples: int = 39,
    corpus: Corpus | None = None,
    **options: Any,
) -> Verdict:
    """Test whether each fact is stored in the neurons that `locate` finds for it.

    Neurons are chosen on half of a fact's wordings and controls, and every effect is measured on the other
    half. `samples` matched random sets give the p-value. The loss is measured on the first texts of `corpus`,
    by default the package's own in the fact's language.
    """
    choose = selector(method, k, seed, options)
    check_repeats("samples", samples, minimum=19)  # fewer can't give p ≤ 0.05
    facts = list(dict.fromkeys(as_facts(facts)))
    others = control_facts(facts, controls)
    pool, neurons, channels = (
        Pool(model, others, seed),
        CleanGates(model, "neurons"),
        CleanGates(model, "channels"),
    )
    given = None if corpus is None else _text(model, corpus)
    texts = {script: given or _text(model, bundled_corpus(script)) for script in set(map(script_of, facts))}
    found, effects = [], []
    for block in blocks(model, facts, "Verifying facts"):
        halves = [halve(pool, wordings) for wordings in block]
        targets, wrongs = [half.choosing for half in halves], [_aimed_wrongly(pool, half) for half in halves]
        chosen = choose(neurons, [*targets, *(wrong.choosing for wrong in wrongs if wrong)], k)
        nulls = iter(chosen[len(halves) :])
        rivals = [] if method == "knowledge_neurons" else choose(channels, targets, k)
        by_fact = {}
        for n, (half, wrong) in enumerate(zip(halves, wrongs, strict=True)):
            tests: dict[str, Sequence[Passage]] = {
                **half.unseen,
                **half.controls,
                "text": texts[script_of(half.fact)],
            }
            trials = [
                *_zeroed("located", chosen[n], tests),
                *_chance_and_patches(pool, half, chosen[n], samples),
            ]
            if wrong:
                trials += _zeroed("null", next(nulls), {**half.unseen, "wrong_answer": _joined(wrong.unseen)})
            if rivals:
                trials += _zeroed("rival", rivals[n], tests, "channels")
            found.append(neuron_table(half.fact, chosen[n]))
            by_fact[half.fact] = trials
        effects.append(measure(model, by_fact))
    known = knows(model, facts, controls=others)
    return Verdict(pd.concat(found, ignore_index=True), pd.concat(effects, ignore_index=True), known)


def measure(model: Model, by_fact: Mapping[Fact, Sequence[Trial]]) -> pd.DataFrame:
    """A row of effects for each trial. A text's log-probability is its mean per token.

    Facts share most of their controls and all the texts, so several together need fewer unchanged passes.
    """
    trials = [(fact, trial) for fact, own in by_fact.items() for trial in own]
    passages = list(dict.fromkeys(trial.variant.prompt for _, trial in trials))
    outcomes = run(model, [*map(Variant, passages), *(trial.variant for _, trial in trials)], ranks=True)
    clean = dict(zip(passages, outcomes, strict=False))
    rows = []
    for (fact, trial), after in zip(trials, outcomes[len(passages) :], strict=True):
        passage = trial.variant.prompt
        before, is_prompt = clean[passage], isinstance(passage, Prompt)
        tokens = 1 if is_prompt else len(passage.answer)
        changed = np.not_equal(before.prediction, after.prediction)
        rows.append(
            {
                "fact": str(fact.id),
                "choice": trial.choice,
                "test": trial.test,
                "sample": trial.sample,
                "prompt": passage.text if isinstance(passage, Prompt) else "",
                "answer": passage.fact.answer if isinstance(passage, Prompt) else "",
                "prob_before": np.exp(before.logprob / tokens),
                "prob_after": np.exp(after.logprob / tokens),
                "logprob_before": before.logprob / tokens,
                "logprob_after": after.logprob / tokens,
                "rank_before": before.rank if is_prompt else np.nan,
                "rank_after": after.rank if is_prompt else np.nan,
                "changed": float(changed.any() if is_prompt else changed.mean()),
            }
        )
    return pd.DataFrame(rows)


def _joined(controls: Controls) -> list[Prompt]:
    return [prompt for prompts in controls.values() for prompt in prompts]


def _text(model: Model, corpus: Corpus) -> list[Passage]:
    usable = (
        part for part in excerpts(model, read_corpus(corpus), length=TEXT_TOKENS, predict=True) if part.answer
    )
    if not (passages := [part for _, part in zip(range(TEXTS), usable, strict=False)]):
        raise ValueError("The corpus has too little text to measure a loss on.")
    return list(passages)


def _zeroed(
    name: str, choice: Choice, tests: dict[str, Sequence[Passage]], site: Site = "neurons"
) -> list[Trial]:
    return [
        Trial(name, test, zeroing(p, choice.units, site)) for test, prompts in tests.items() for p in prompts
    ]


def _aimed_wrongly(pool: Pool, half: Halves) -> Halves | None:
    """The same wordings and controls, with an answer that isn't the fact's."""
    if (answer := pool.wrong_answer(half.fact)) is None:
        return None

    def wrongly(prompts: Sequence[Prompt]) -> list[Prompt]:
        return [p for prompt in prompts for p in encode_fact(pool.model, prompt.alone.with_answer(answer))]

    choosing = replace(half.choosing, wordings=wrongly(half.choosing.wordings))
    return replace(half, choosing=choosing, unseen={test: wrongly(own) for test, own in half.unseen.items()})


def _chance_and_patches(pool: Pool, half: Halves, choice: Choice, samples: int) -> Iterator[Trial]:
    unseen = _joined(half.unseen)
    activations = read_site(Batch(pool.model, unseen), "all")
    sizes = np.mean([own.abs().mean(1).cpu().numpy() for own in activations], axis=0)
    rng = np.random.default_rng(seed_for(pool.seed, half.fact.id, "chance"))
    for sample, units in enumerate(matched_random(sizes, choice.units, samples, rng), start=1):
        for test, prompts in half.unseen.items():
            yield from (Trial("random", test, zeroing(prompt, units), sample) for prompt in prompts)
    donors = [(prompt, own) for prompt, own in zip(unseen, activations, strict=True) if prompt.subject]
    if donors:
        yield from _patches(pool, half, choice, *donors[0])


def _patches(pool: Pool, half: Halves, choice: Choice, donor: Prompt, activations: Tensor) -> Iterator[Trial]:
    """Do the neurons carry the answer to other subjects, and leave those subjects' other facts alone?"""

    def patched(prompt: Prompt, at: At) -> Variant:
        shift = activations[:, matching(prompt, donor, at)]
        return Variant(prompt, change_units(choice.units, prompt.positions(at), shift=shift))

    others = half.controls.get("same_relation") or half.controls.get("other_subject", [])
    for other in [prompt.fact for prompt in others if prompt.fact.subject][:OTHER_SUBJECTS]:
        with suppress(ValueError):  # a longer subject may not fit
            for prompt in encode_fact(pool.model, donor.alone.with_subject(str(other.subject))):
                for at in ("subject", "answer"):
                    yield Trial("located", f"patch_{at}", patched(prompt, at))
        for prompt in pool.same_subject(other):
            if prompt.subject:
                yield Trial(
                    "located",
                    "patch_other_facts",
                    patched(prompt, "subject"),
                )
