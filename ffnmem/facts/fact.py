"""A fact: a prompt and its answer."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from ffnmem.facts.wording import (
    ANSWER_FIRST,
    ANSWER_MARK,
    SUBJECT_MARK,
    fill,
    fill_subject,
    is_question,
    mark_subject,
)
from ffnmem.validation import as_list


class _DerivedId(str):
    """Marks an id as computed from the content, so that a changed copy of the fact gets a new one."""


@dataclass(frozen=True)
class Origin:
    """The fact from which another was made by swapping its subject or answer, or by adding a lead-in.

    The derived fact is scored inside the model's reply to the original question, so no new one is generated.
    """

    subject: str | None
    answers: tuple[str, ...]
    against: str | None
    lead_in: str = ""


@dataclass(frozen=True)
class Fact:
    """A prompt and its answer.

    The prompt and its paraphrases are the fact's wordings. In a wording, `[X]` or `{}` stands for the
    subject, and `[Y]`, `[MASK]` or `<mask>` for the answer, which otherwise comes last. `aliases` are other
    ways to write the answer, and their probabilities are added to the answer's. `against` is a rival answer:
    scores and effects are then of log p(answer) − log p(rival). The default `id` derives from the content.

    If a wording is a question, the answer is scored at the place where the model's own reply gives an answer.
    If `reply` gives the start of the reply, the answer is scored right after that start instead. `origin` is
    set by the `with_` methods.
    """

    prompt: str
    answer: str
    _: KW_ONLY
    subject: str | None = None
    relation: str | None = None
    paraphrases: Sequence[str] = ()
    language: str | None = None
    aliases: Sequence[str] = ()
    against: str | None = None
    reply: str | None = None
    id: str = ""
    origin: Origin | None = None

    def __post_init__(self) -> None:
        for name in ("paraphrases", "aliases"):
            given = getattr(self, name)
            object.__setattr__(self, name, () if given is None else tuple(as_list(given)))
        for name in ("relation", "language"):
            if getattr(self, name) is not None:
                _text(getattr(self, name), f"The {name} of {self.prompt!r}")
        for prompt in (self.prompt, *self.paraphrases):
            _check_prompt(prompt, self.subject)
        if self.reply is not None and self.reply != "":
            _check_prompt(self.reply, self.subject, "The start of the reply")
        object.__setattr__(self, "answer", _text(self.answer, f"The answer to {self.prompt!r}"))
        for name, word in (("subject", "subject"), ("against", "rival answer")):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _text(given, f"The {word} of {self.prompt!r}"))
        aliases = dict.fromkeys(_text(alias, f"An alias of {self.answer!r}") for alias in self.aliases)
        object.__setattr__(self, "aliases", tuple(alias for alias in aliases if alias != self.answer))
        if self.against in (self.answer, *self.aliases):
            raise ValueError(f"The rival answer to {self.prompt!r} is the answer itself, {self.against!r}.")
        derive = self.id in ("", None) or isinstance(self.id, _DerivedId)
        object.__setattr__(self, "id", self._derived_id() if derive else str(self.id))

    @property
    def prompts(self) -> tuple[str, ...]:
        """The prompt and its paraphrases with the subject filled in, as the `prompt` column shows them."""
        return tuple(fill_subject(prompt, self.subject) for prompt in (self.prompt, *self.paraphrases))

    @property
    def asks(self) -> bool:
        """Whether any of the wordings is a question."""
        return any(map(is_question, (self.prompt, *self.paraphrases)))

    @property
    def first_asked(self) -> Origin:
        """The subject and answers of the original question, which identify the model's reply to it."""
        return self.origin or Origin(self.subject, (self.answer, *self.aliases), self.against)

    def with_subject(self, subject: str) -> "Fact":
        """The same wordings and answer, asked of another subject. A reply keeps its wording."""
        if self.subject is None:
            raise ValueError(f"The fact {self.id!r} has no subject to swap. Give it subject=.")
        usable = [prompt for prompt in self._marked() if "[X]" in prompt]
        if not usable:
            raise ValueError(f"The subject {self.subject!r} is not in the prompt {self.prompt!r}.")
        reply = self.reply and mark_subject(self.reply, self.subject)
        return self._varied(prompt=usable[0], subject=subject, paraphrases=usable[1:], reply=reply, id="")

    def with_answer(self, answer: str) -> "Fact":
        """The same wordings with another answer in the same place, without the old one's aliases or rival."""
        return self._varied(answer=answer, aliases=(), against=None)

    def with_lead_in(self, text: str) -> "Fact":
        """The same fact with `text` before each wording, inside the user's turn. A reply is kept."""
        prompt, *others = (text + wording for wording in self._marked())
        origin = replace(self.first_asked, lead_in=text + self.first_asked.lead_in)
        return replace(self, prompt=prompt, paraphrases=others, origin=origin if self.asks else None)

    def _marked(self) -> list[str]:
        wordings = [self.prompt, *self.paraphrases]
        return wordings if self.subject is None else [mark_subject(text, self.subject) for text in wordings]

    def _varied(self, **changes: Any) -> "Fact":
        return replace(self, origin=self.first_asked if self.asks else None, **changes)

    def _derived_id(self) -> str:
        name = f"{fill_subject(self.prompt, self.subject).strip()} → {self.answer}"
        details: list[object] = [self.subject, self.relation, self.language, self.paraphrases]
        details += [self.aliases, self.against] if self.aliases or self.against else []
        details += [[self.reply, self.origin]] if self.reply is not None or self.origin else []
        if any(details) or self.prompt != self.prompt.strip():
            content = json.dumps([self.prompt, *details], default=str)
            name += " #" + hashlib.sha256(content.encode()).hexdigest()[:6]
        return _DerivedId(name)


Facts = Fact | Iterable[Fact]


def as_facts(facts: Facts) -> list[Fact]:
    """One fact or any iterable of them as a list. Two different facts may not share an id."""
    if hasattr(facts, "columns"):
        raise ValueError("Expected facts, not a table. Read it with load_facts(table) first.")
    listed = as_list(facts)
    if not listed:
        raise ValueError("No facts were given.")
    checked: list[Fact] = []
    by_id: dict[str, Fact] = {}
    for fact in listed:
        if not isinstance(fact, Fact):
            raise ValueError(f"Expected Fact(prompt, answer), or facts from load_facts, not {fact!r:.80}.")
        if by_id.setdefault(fact.id, fact) != fact:
            raise ValueError(f"Two different facts have the id {fact.id!r}.")
        checked.append(fact)
    return checked


def skipped_prompts(facts: Iterable[Fact]) -> str:
    """The message about wordings that a causal model skips, because the answer precedes the subject."""
    skipped = [
        fill(prompt, fact.answer, fact.subject).answer_first
        for fact in facts
        for prompt in (fact.prompt, *fact.paraphrases)
    ]
    return f"Skipped {sum(skipped)} of {len(skipped)} prompts: {ANSWER_FIRST}."


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be text, not {value!r}.")
    if not value.strip():
        raise ValueError(f"{what} is empty.")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{what} holds bytes that aren't UTF-8: {value!r:.60}.")
    return value.strip()


def _check_prompt(prompt: str, subject: str | None, what: str = "The prompt") -> None:
    marks = len(ANSWER_MARK.findall(_text(prompt, what)))
    if marks > 1:
        raise ValueError(f"{prompt!r} marks the answer {marks} times. One mark stands for all its tokens.")
    if subject is None and SUBJECT_MARK.search(prompt):
        raise ValueError(f"{prompt!r} has a place for a subject, but the fact has none. Give subject=.")
