"""Make a fact of what a user types."""

from dataclasses import replace

from ffnmem.engine.guessing import own_answer
from ffnmem.facts.fact import Fact
from ffnmem.facts.load import load_facts
from ffnmem.facts.wording import fill
from ffnmem.model.language_model import Model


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
