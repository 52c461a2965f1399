"""Make a fact of what a user types."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ffnmem.facts.fact import Fact
from ffnmem.facts.guessing import bundled_match, evident_subject
from ffnmem.facts.phrases import first_sentence
from ffnmem.facts.replies import first_answer
from ffnmem.facts.wording import ANSWER_MARK, fill, fill_subject, is_chinese, is_question
from ffnmem.interventions.generation import NAME_TOKENS, mask_fillings, written
from ffnmem.model.chat import reply_to
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import first_prompt, own_reply
from ffnmem.model.scope import isolated

# A masked model's answer is taken if the geometric mean of its tokens' probabilities reaches this.
_SURE_ENOUGH = 0.25
_GIVE_ANSWER = "Give the answer with --answer."


class Asked(NamedTuple):
    """`notes` say what was taken from where.

    With `own_answer`, the answer is merely what the model says, and nothing may be called correct.
    `other_answer` is what the model's reply to a question gives instead of the answer, for use as `against`.
    """

    fact: Fact
    notes: tuple[str, ...]
    own_answer: bool
    other_answer: str | None = None


@isolated
def fact_for(
    model: Model,
    prompt: str,
    answer: str | None,
    subject: str | None,
    *,
    paraphrases: Sequence[str] = (),
    relation: str | None = None,
    reply: str | None = None,
) -> Asked:
    """The fact that a user means. What is missing comes from a bundled fact, the prompt, or the model."""
    placeholder = "的" if is_chinese(prompt) else "a"
    given = {"subject": subject, "paraphrases": paraphrases, "relation": relation, "reply": reply}
    fact, notes = Fact(prompt, placeholder if answer is None else answer, **given), []  # type: ignore[arg-type]
    bundled = bundled_match(prompt, fact.subject)
    if bundled and (answer is None or fact.answer.casefold() == bundled.answer.casefold()):
        fact = _with_bundled(fact, bundled)
        taken = f"the answer {bundled.answer}, " if answer is None else ""
        notes.append(
            f"Took {taken}the subject {bundled.subject} and "
            f"{len(fact.paraphrases) - len(paraphrases)} more wordings from the bundled fact {bundled.id}."
        )
    elif subject is None and (found := evident_subject(prompt, answer)):
        fact = replace(fact, subject=found)
        notes.append(f"Took {found} as the subject. Give another with --subject.")
    own = answer is None and bundled is None
    if own:
        fact = _with_own_answer(model, fact)
        if fact.prompt != prompt:
            notes.append(f"Extended the prompt to {fact.prompts[0]!r}, as the model itself goes on.")
        notes.append(
            f"Took the model's own answer, {fact.answer}, which may be wrong. Give another with --answer."
        )
    said = (
        own_reply(model, first_prompt(model, replace(fact, paraphrases=()))) if is_question(prompt) else None
    )
    return Asked(fact, tuple(notes), own, said.said if said and said.kind == "other" else None)


def _with_bundled(fact: Fact, bundled: Fact) -> Fact:
    def sentence(wording: str) -> str:
        return fill(wording.strip(), bundled.answer, bundled.subject).ended

    own = set(map(sentence, (fact.prompt, *fact.paraphrases)))
    others = [wording for wording in bundled.prompts if sentence(wording) not in own]
    return replace(
        bundled,
        prompt=fact.prompt,
        paraphrases=(*fact.paraphrases, *others),
        relation=fact.relation or bundled.relation,
        reply=fact.reply,
    )


def _with_own_answer(model: Model, fact: Fact) -> Fact:
    """The fact with the whole name, number or other content words that the model gives."""
    shown = fill_subject(fact.prompt, fact.subject)
    if is_question(fact.prompt) and not model.masked:
        # With no answer to look for, so that one is found by its form alone.
        reply = reply_to(model, replace(fact, origin=replace(fact.first_asked, answers=())), fact.prompt)
        if not reply.said:
            what = "refuses to answer" if reply.kind == "refusal" else "gives no answer to"
            raise ValueError(f"{model.name} {what} {shown!r}: it says {reply.text.strip()!r}. {_GIVE_ANSWER}")
        return replace(fact, answer=reply.said)
    asked = first_prompt(model, replace(fact, paraphrases=()))
    if model.masked:
        best = mask_fillings(model, asked)[0]
        if not best.is_answer or best.sureness < _SURE_ENOUGH:
            raise ValueError(f"{model.name} is sure of no answer to {shown!r}. {_GIVE_ANSWER}")
        return replace(fact, answer=best.text)
    (text,) = written(model, [asked], NAME_TOKENS)
    span = first_answer(shown, text)
    lead = text[: span[0]] if span else ""
    if span is None or (lead.strip() and ANSWER_MARK.search(fact.prompt)):
        first = first_sentence(text)
        raise ValueError(
            f"{model.name} puts no answer after {shown!r} that the prompt doesn't hold already: it writes "
            f"{first!r}. {_GIVE_ANSWER}"
        )
    prompt = fact.prompt.rstrip(" ") + lead.rstrip(" ") if lead.strip() else fact.prompt
    answer = text[slice(*span)]
    if not lead.endswith(" ") and fill(prompt, answer, fact.subject).text.endswith(f" {answer}"):
        prompt = (
            prompt if ANSWER_MARK.search(prompt) else prompt.rstrip(" ") + "[Y]"
        )  # "19" goes on as "1945"
    return replace(fact, prompt=prompt, answer=answer)
