"""The answer before and after an intervention, and the verbs that are one call of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import pandas as pd

from ffnmem.engine.batches import run
from ffnmem.engine.results import answer_columns, effect_table, prompt_table
from ffnmem.engine.variants import Outcome, Variant, staged
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.interventions.activations import Patch, Scale, ToMean
from ffnmem.interventions.base import Changes, Intervention, applied, as_interventions, prepared
from ffnmem.interventions.saying import as_written, is_generated
from ffnmem.model.chat import fetch_replies
from ffnmem.model.language_model import Model
from ffnmem.model.places import At
from ffnmem.model.prompts import Prompt, encode, encode_fact, own_reply
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.units import Neurons
from ffnmem.validation import check_choice


@splits()
@isolated
def score(model: Model, facts: Facts) -> pd.DataFrame:
    """The probability of each prompt's whole answer.

    `rank` is that of the answer's worst token, from 1, with the earlier ones given: a masked model fills its
    masks one at a time, from the left. `correct` means rank 1. `prediction` is what the model writes in the
    answer's place, for as many tokens. With a rival answer, `margin` is log p(answer) − log p(rival).

    For a question, `reply` is the plain model's own greedy reply, in which the answer is scored. `against` is
    the other answer that it gives, if any, and `refused` says that it declines to answer.
    """
    prompts = encode(model, facts)
    columns = answer_columns(model, prompts, answers(model, prompts))
    table = prompt_table(prompts, answer=[prompt.fact.answer for prompt in prompts], **columns)
    return table.assign(correct=table["rank"] == 1, **_reply_columns(model, prompts))


def _reply_columns(model: Model, prompts: Sequence[Prompt]) -> dict[str, Any]:
    fetch_replies(model, dict.fromkeys(prompt.fact for prompt in prompts), started=True)
    replies = [own_reply(model, prompt) for prompt in prompts]
    columns: dict[str, Any] = {"reply": pd.array([r and r.text.strip() for r in replies], dtype="str")}
    if any(replies):
        others = [r.said if r and r.kind == "other" else None for r in replies]
        columns["against"] = pd.array(others, dtype="str")
        columns["refused"] = [r is not None and r.kind == "refusal" for r in replies]
    return columns


def answers(model: Model, prompts: Sequence[Prompt], change: Changes = ()) -> list[Outcome]:
    """Each prompt's outcome, with the rank and the prediction of greedy writing."""
    with applied(model, change):
        return as_written(model, prompts, run(model, [Variant(prompt) for prompt in prompts], ranks=True))


@splits()
@isolated
def measure(model: Model, facts: Facts, change: Changes) -> pd.DataFrame:
    """The columns of `score` for each prompt, before and after an intervention or a list of them."""
    return _measured(model, encode(model, facts), as_interventions(change))


def _measured(model: Model, prompts: list[Prompt], interventions: list[Intervention]) -> pd.DataFrame:
    prompts = prepared(model, prompts, interventions)
    if len(interventions) > 1 or any(one.changes_modules for one in interventions):
        return effect_table(model, prompts, answers(model, prompts), answers(model, prompts, interventions))
    # Both runs share their passes, and all that lies below and before the change.
    steps = partial(staged, [one.steps(model) for one in interventions])
    both = run(model, [v for p in prompts for v in (Variant(p), Variant.of(p, steps))], ranks=True)
    before, after = as_written(model, prompts, both[::2]), both[1::2]
    if not all(map(partial(is_generated, model), prompts, after)):
        with applied(model, interventions):
            after = as_written(model, prompts, after)
    return effect_table(model, prompts, before, after)


@splits()
@isolated
def ablate(
    model: Model,
    facts: Facts,
    neurons: Neurons,
    *,
    at: At = "all",
    baseline: Literal["zero", "mean"] = "zero",
    corpus: Corpus | None = None,
) -> pd.DataFrame:
    """Set the neurons or heads to zero, or to their mean on `corpus`, and measure the answer.

    `corpus` defaults to the package's own text in the prompt's language.
    """
    check_choice("baseline", baseline, ("zero", "mean"))
    return measure(
        model, facts, Scale(neurons, at=at) if baseline == "zero" else ToMean(neurons, corpus, at=at)
    )


@splits()
@isolated
def amplify(
    model: Model, facts: Facts, neurons: Neurons, *, at: At = "all", factor: float = 2.0
) -> pd.DataFrame:
    """Multiply the activations of the neurons or heads by `factor`, and measure the answer."""
    return measure(model, facts, Scale(neurons, factor, at=at))


@splits()
@isolated
def patch(model: Model, fact: Facts, source: Fact, neurons: Neurons, *, at: At = "answer") -> pd.DataFrame:
    """Measure a `Patch` of the neurons or heads from `source`, for both facts' answers.

    `source_prob_before` and `source_prob_after` are for the source's answer, in the wording of `fact`.
    """
    change, facts = Patch(neurons, source, at=at), as_facts(fact)
    prompts = encode(model, facts)
    # The id stays, so that the source's answer is measured under the same units.
    crossed = (replace(f.with_answer(source.answer), aliases=source.aliases, id=str(f.id)) for f in facts)
    both = _measured(model, prompts + [p for f in crossed for p in encode_fact(model, f)], [change])
    own, other = both[: len(prompts)], both[len(prompts) :].reset_index(drop=True)
    return own.assign(source_prob_before=other["prob_before"], source_prob_after=other["prob_after"])
