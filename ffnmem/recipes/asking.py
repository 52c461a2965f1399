"""Make a fact of what a user types."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ffnmem.facts.fact import Fact
from ffnmem.facts.guessing import bundled_match, evident_subject
from ffnmem.facts.phrases import first_sentence, is_content, words_of
from ffnmem.facts.replies import first_answer
from ffnmem.facts.wording import ANSWER_MARK, fill, fill_subject, is_chinese, is_question
from ffnmem.interventions.generation import NAME_TOKENS, mask_fillings, written
from ffnmem.interventions.measuring import score
from ffnmem.model.chat import reply_to
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import encode_fact, first_prompt
from ffnmem.model.scope import isolated

# A masked model's answer is taken if the geometric mean of its tokens' probabilities reaches this.
_SURE_ENOUGH = 0.25
# A causal model's own answer is taken only if the whole of it has this probability.
_LEAST_PROB = 0.05
_GIVE_ANSWER = "Give the answer with --answer."


class Asked(NamedTuple):
    """The fact that was built from a user's input, with `notes` that say where its missing parts came from.

    `own_answer` is True if the answer is only what the model says, so that it must not be called correct.
    """

    fact: Fact
    notes: tuple[str, ...]
    own_answer: bool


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
        fact = _with_bundled(model, fact, bundled)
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
        if not model.masked:
            _check_sure(model, fact)
        if fact.prompt != prompt:
            notes.append(f"Extended the prompt to {fact.prompts[0]!r}, as the model itself goes on.")
        notes.append(
            f"Took the model's own answer, {fact.answer}, which may be wrong. Give another with --answer."
        )
    return Asked(fact, tuple(notes), own)


def _with_bundled(model: Model, fact: Fact, bundled: Fact) -> Fact:
    """The bundled fact, with the user's wordings first and without those that the model can't use."""

    def sentence(wording: str) -> str:
        return fill(wording.strip(), bundled.answer, bundled.subject).ended

    own = set(map(sentence, (fact.prompt, *fact.paraphrases)))
    usable = [bundled.prompts[prompt.wording] for prompt in encode_fact(model, bundled)]
    others = [wording for wording in usable if sentence(wording) not in own]
    return replace(
        bundled,
        prompt=fact.prompt,
        paraphrases=(*fact.paraphrases, *others),
        relation=fact.relation or bundled.relation,
        reply=fact.reply,
    )


def _check_sure(model: Model, fact: Fact) -> None:
    """Greedy decoding always writes something, so an improbable answer is a guess and not worth a verdict."""
    row = score(model, replace(fact, paraphrases=())).iloc[0]
    if row["prob"] < _LEAST_PROB:
        raise ValueError(
            f"{model.name} is sure of no answer to {row['prompt']!r}: its best guess, {fact.answer!r}, has "
            f"probability {row['prob']:.2g}. {_GIVE_ANSWER}"
        )


def _with_own_answer(model: Model, fact: Fact) -> Fact:
    """The fact with the whole name, number or other content words that the model gives."""
    shown = fill_subject(fact.prompt, fact.subject)
    if is_question(fact.prompt) and not model.masked:
        # The placeholder answer is taken out, so that the reply's answer is found by its form alone.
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
    # After "is home to the" or the like, a name answers another question than the user's.
    strays = any(is_content(word) for word in words_of(lead) - words_of(shown))
    if span is None or strays or (lead.strip() and ANSWER_MARK.search(fact.prompt)):
        first = first_sentence(text)
        raise ValueError(
            f"{model.name} does not follow {shown!r} with an answer: it writes {first!r}. {_GIVE_ANSWER}"
        )
    prompt = fact.prompt.rstrip(" ") + lead.rstrip(" ") if lead.strip() else fact.prompt
    answer = text[slice(*span)]
    if not lead.endswith(" ") and fill(prompt, answer, fact.subject).text.endswith(f" {answer}"):
        # The answer continues the prompt's last word, as "45" does "19".
        prompt = prompt if ANSWER_MARK.search(prompt) else prompt.rstrip(" ") + "[Y]"
    return replace(fact, prompt=prompt, answer=answer)
