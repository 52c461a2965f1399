"""Make a fact of what a user types."""

import re
from dataclasses import replace

from ffnmem.engine.decoding import continuations
from ffnmem.facts.fact import Fact
from ffnmem.facts.load import load_facts
from ffnmem.facts.wording import fill, is_chinese
from ffnmem.interventions.generation import surest_masks
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import first_prompt

_MOST_TOKENS, _MOST_CHINESE_CHARACTERS = 12, 4


def fact_for(model: Model, prompt: str, answer: str | None, subject: str | None) -> tuple[Fact, str | None]:
    """The fact, and a sentence on where its missing parts came from: a bundled fact, or else the model."""
    for bundled in load_facts("bundled"):
        if (answer or bundled.answer).strip() != bundled.answer or (
            subject or bundled.subject
        ) != bundled.subject:
            continue
        typed = fill(prompt.strip(), bundled.answer, subject).ended
        others = [
            wording for wording in bundled.prompts if fill(wording, bundled.answer, None).ended != typed
        ]
        if len(others) < len(bundled.prompts):
            fact = replace(bundled, prompt=prompt, paraphrases=others)
            return fact, f"Using the bundled fact {bundled.id}, whose answer is {bundled.answer}."
    if answer is not None:
        return Fact(prompt, answer, subject=subject), None
    answer = own_answer(model, prompt, subject)
    return Fact(
        prompt, answer, subject=subject
    ), f"Using the model's own answer, {answer}. Give another with --answer."


def own_answer(model: Model, prompt: str, subject: str | None = None) -> str:
    """A causal model's next word, or the run of up to four masks that a masked model fills most surely."""
    asked = first_prompt(model, Fact(prompt, "的" if is_chinese(prompt) else "a", subject=subject))
    (ids,) = continuations(model, [surest_masks(model, asked) if model.masked else asked], _MOST_TOKENS)
    text = model.vocabulary.text(ids) if model.masked else model.vocabulary.tokenizer.decode(ids)
    if not (word := re.match(r"\w[\w ]*$" if model.masked else r"\W*\w+", text.strip())):
        raise ValueError(f"{model.name} puts no word after {prompt!r}. Give the answer.")
    return word[0][:_MOST_CHINESE_CHARACTERS] if is_chinese(word[0]) else word[0]
