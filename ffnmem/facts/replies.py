"""Read a model's reply: where its answer stands, which answer that is, or that it refuses."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Literal

from ffnmem.facts.phrases import (
    Shape,
    asked_shape,
    chinese_phrases,
    is_content,
    is_modifier,
    phrases,
    sentences,
    shape_of,
    words_of,
)
from ffnmem.facts.wording import Characters, is_chinese, whole_words

_REFUSAL = re.compile(
    r"(?i)\bI(?:['’]m| am) (?:sorry|afraid|unable|not (?:able|sure|aware|capable)|(?:just |only )?an? "
    r"(?:AI|(?:large )?language model))\b|\bI (?:apologi[sz]e|can['’]?t|cannot|won['’]t|do(?:n['’]t| not) "
    r"(?:know|have))\b|\bas an? (?:AI|language model)\b|^\W*sorry\b"
    r"|抱歉|对不起|我(?:无法|不能|不知道|不清楚|不确定)|作为一个?(?:AI|人工智能|语言模型)"
)
_LINK = re.compile(r"(?:\b(?:is|was|are|were)(?: called| named)? |是)[*\"“]*")
_DENIAL = re.compile(r"(?i)(?:\bnot|n['’]t|rather than|instead of|不是|而非|并非)[\s*\"“]*\Z")


@dataclass(frozen=True)
class Reply:
    """`said` is the answer that `text` gives, from the index `place`.

    It is the fact's own answer or an alias if `kind` is "right", and another if it is "other". A "refusal",
    and a reply in which "nothing" looks like an answer, have their `place` at the start and no `said`.
    """

    text: str
    place: int
    said: str
    kind: Literal["right", "other", "refusal", "nothing"]


@lru_cache(maxsize=4096)
def read_reply(
    question: str,
    text: str,
    subject: str | None,
    answers: tuple[str, ...] = (),
    against: str | None = None,
    start: int = 0,
) -> Reply:
    """The first mention of one of `answers`, unless the reply has plainly given another answer before it.

    Another answer is `against`, or a phrase like the answer (a name, a number) that the question lacks.
    """
    statements = [(a, b) for a, b in sentences(text, start) if not text[a:b].rstrip().endswith(("?", "？"))]
    named = subject_mentions(text, subject, surname=False)

    def first(names: Sequence[str]) -> Characters | None:
        found = (span for name in names for span in whole_words(text, f"(?i){re.escape(name)}"))
        stated = (s for s in found if any(a <= s[0] < b for a, b in statements) and not _inside(s, named))
        affirmed = (span for span in stated if not _DENIAL.search(text, 0, span[0]))
        return min(affirmed, key=lambda span: (span[0], -span[1]), default=None)

    right, rival = first(answers), first([against] if against else [])
    refuses = any(_REFUSAL.search(text[a:b]) for a, b in statements[:1])
    asked = _question_proper(question, subject)
    shape = shape_of(answers[0]) if answers else asked_shape(asked)
    other = None
    for a, b in statements:
        if refuses:  # It may go on to answer after all: "However, the capital of Assam is Guwahati."
            link = _LINK.search(text, next((end for _, end in named if a < end < b), b), b)
            if link is None or not any(s[0] == link.end() for s in new_phrases(text, (a, b), asked, shape)):
                continue
            a = link.start()
        other = min(filter(None, [rival, next(new_phrases(text, (a, b), asked, shape), None)]), default=None)
        if other and other[0] < b:
            # "The capital of Australia is Sydney." has answered, whatever a later sentence says.
            plainly = other == rival or not any(new_phrases(text, (a, other[0]), asked, None))
            if right and (right[0] < (other[1] if other == rival else b) or not plainly):
                other = None
            break
    if span := other or right:
        return Reply(text, span[0], text[slice(*span)], "other" if other else "right")
    place = len(text) - len(text[start:].lstrip())
    return Reply(text, place, "", "refusal" if refuses else "nothing")


def first_answer(prompt: str, text: str) -> Characters | None:
    """The answer with which `text` continues a statement.

    It is a name or a number in the first clause. Unless the prompt asks for one of those, it may also be
    ordinary words that come after at most an article and complete the statement. So "steel" answers in
    "is made of steel and glass", and "home" does not in "is home to".
    """
    clause = re.match(r"(?:[^,;，；]|(?<=\d),(?=\d))*", text[: next(sentences(text), (0, 0))[1]])
    found = list(new_phrases(text, (0, clause.end() if clause else 0), prompt, None))
    for start, end in sorted(found, key=lambda span: bool(text[: span[0]].strip())):
        named = shape_of(text[start:]) != "word" and not is_modifier(text, (start, end), prompt)
        after = re.split(r"\W", text[end:].lstrip(" "))[0]
        complete = after in ("", "and", "or") or (is_content(after) and after.casefold() in words_of(prompt))
        plain = len(text[:start].split()) <= 1 and complete and asked_shape(prompt) is None
        if end < len(text) and (named or plain):
            return start, end
    return None


def new_phrases(text: str, within: Characters, prompt: str, shape: Shape | None) -> Iterator[Characters]:
    """The phrases that the prompt lacks and that have the shape. With "word" or None, any shape will do."""
    if is_chinese(text[slice(*within)]) and shape != "number":
        yield from (span for span in chinese_phrases(text, within) if text[slice(*span)] not in prompt)
        return
    known, fresh = words_of(prompt), []
    for start, end in phrases(text, within):
        words, own = text[start:end].split(), shape_of(text[start:])
        if own == "word":  # "eight legs", when legs were asked about
            end = start + len(" ".join(takewhile(lambda word: word not in known, words)) or text[start:end])
        # "Albert Einstein" only spells out the prompt's "Einstein".
        spelt_out = own == "name" and len(words) > 1 and words[-1] in prompt.replace("?", " ").split()
        if words_of(text[start:end]) - known and not spelt_out and shape in (own, "word", None):
            vague = is_modifier(text, (start, end), prompt) or (shape is None and own == "word")
            linked = any(link.end() == start for link in _LINK.finditer(text, *within))
            fresh.append((vague, not linked and start > within[0] + 1, start, end))
    yield from ((start, end) for *_, start, end in sorted(fresh))


def subject_mentions(text: str, subject: str | None, *, surname: bool = True) -> list[Characters]:
    """Where a reply names the subject, in any case, or by the last word of a name alone."""
    if subject is None:
        return []
    *others, last = subject.split()
    short = f"|{re.escape(last)}" if surname and others and last.istitle() else ""
    return whole_words(text, f"(?i:{re.escape(subject)}){short}")


def _inside(span: Characters, others: Sequence[Characters]) -> bool:
    """Whether the span is only a part of another, as "Mexico" is of the subject "Mexico City"."""
    return any(start <= span[0] and span[1] <= end for start, end in others)


def _question_proper(question: str, subject: str | None) -> str:
    """The words that a reply may repeat without answering: the last sentence's, less answers it offers."""
    *_, (start, end) = sentences(question)
    asked = question[start:end]
    if re.search(r"\bor\b|还是", asked):
        asked = re.sub(r"\b[A-Z\d]\w*|[\u4e00-\u9fff]", "", asked)
    return f"{asked} {subject or ''}"
