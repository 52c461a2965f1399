"""The text rules of a prompt: where its subject and its answer stand, and how they are spaced."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

# The marks may be typed in full-width brackets, or in lower case unless that is an index such as a[x].
_OPEN, _CLOSE, _NO_INDEX = r"[\[［【]", r"[\]］】]", r"(?<![A-Za-z0-9\])])"
_NAMED_MARK = re.compile(f"{_OPEN}X{_CLOSE}|{_NO_INDEX}{_OPEN}x{_CLOSE}|[{{｛]subject[}}｝]")
SUBJECT_MARK = re.compile(f"{_NAMED_MARK.pattern}|[{{｛][}}｝]")
ANSWER_MARK = re.compile(
    rf"{_OPEN}(?:Y|(?i:mask)){_CLOSE}|(?:{_NO_INDEX}|(?<=\[X\])){_OPEN}y{_CLOSE}|(?i:<mask>)|___+|＿＿+"
)

# Han, kana and full-width punctuation: scripts that are written without spaces.
_UNSPACED = "\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U000323af"
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_WORD_CHARACTER = re.compile(rf"[^\W{_UNSPACED}]")
_OPENS = re.compile(r"""(?:[(\[“‘《「『（$€£¥\n]|\w[-/]|(?:^|\s)["'])\Z""")

ANSWER_FIRST = "the answer comes before the subject, and a causal model reads left to right"

Characters = tuple[int, int]


def is_chinese(text: str) -> bool:
    return _UNSPACED_CHARACTER.search(text) is not None


def language_of(text: str) -> str:
    """Which of the two bundled languages suits the text."""
    return "zh" if is_chinese(text) else "en"


def is_question(prompt: str) -> bool:
    """Whether a wording is put to the model as a question: it ends in a question mark, and has no `[Y]`."""
    return prompt.rstrip().endswith(("?", "？")) and not ANSWER_MARK.search(prompt)


@dataclass(frozen=True)
class Sentence:
    """A prompt with its subject and answer filled in, and the characters that each mention covers."""

    text: str
    answer: Characters
    subjects: tuple[Characters, ...]

    @property
    def answer_first(self) -> bool:
        """Whether the answer opens the text or precedes the subject, so that a causal model can't use it."""
        before_subject = bool(self.subjects) and self.subjects[0][0] >= self.answer[1]
        return before_subject or not self.text[: self.answer[0]].strip()

    @property
    def ended(self) -> str:
        """The text, with a full stop if the answer is last: without it, a masked model predicts a stop."""
        if self.text[self.answer[1] :].strip():
            return self.text
        return self.text.rstrip() + ("。" if is_chinese(self.text[: self.answer[0]] or self.text) else ".")


def around_subject(prompt: str, subject: str | None) -> list[str]:
    """The stretches of a prompt before, between and after the places of its subject.

    Those are its marks or, if it has none, its mentions of the subject. Empty braces are a mark only in a
    prompt that has no other and doesn't name the subject, so that code can be a prompt.
    """
    if subject is None:
        return [prompt]
    if _NAMED_MARK.search(prompt):
        return _NAMED_MARK.split(prompt)
    if SUBJECT_MARK.search(prompt) and not whole_words(_blanked(prompt), re.escape(subject)):
        return SUBJECT_MARK.split(prompt)
    return around(prompt, mentions(prompt, subject))


def around(text: str, spans: Sequence[Characters]) -> list[str]:
    """The stretches of a text before, between and after the spans."""
    cuts = [0, *(cut for span in spans for cut in span), len(text)]
    return [text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]


def joined(stretches: Sequence[str], subject: str | None) -> tuple[str, list[Characters]]:
    """The stretches with the subject between them, and where it stands."""
    size = len(subject or "")
    ends = accumulate(len(stretch) + size for stretch in stretches[:-1])
    return (subject or "").join(stretches), [(end - size, end) for end in ends]


def shifted(spans: Iterable[Characters], by: int) -> list[Characters]:
    return [(start + by, end + by) for start, end in spans]


def fill_subject(prompt: str, subject: str | None) -> str:
    """The prompt with the subject in place of its mark."""
    return (subject or "").join(around_subject(prompt, subject))


def mark_subject(prompt: str, subject: str) -> str:
    """The prompt with `[X]` wherever it names the subject, so that another subject can take its place."""
    return "[X]".join(around_subject(prompt, subject))


def space_between(head: str, answer: str) -> str:
    """What goes between a text and an answer that starts a new word."""
    unspaced = is_chinese(answer[0]) or (answer[0].isdigit() and is_chinese(head[-1:]))
    return "" if not head or unspaced or _OPENS.search(head) else " "


def fill(prompt: str, answer: str, subject: str | None) -> Sentence:
    """Write out the sentence. An answer mark with no space before it continues the word that it touches."""
    marked = prompt if subject is None else mark_subject(prompt, subject)
    before, *after = ANSWER_MARK.split(marked)
    trimmed = before.rstrip(" \t\u3000\xa0")
    (head, earlier), (tail, later) = (
        joined([part] if subject is None else part.split("[X]"), subject)
        for part in (trimmed, "".join(after))
    )
    if not after or trimmed != before:
        head += space_between(head, answer)
    end = len(head) + len(answer)
    return Sentence(head + answer + tail, (len(head), end), (*earlier, *shifted(later, end)))


def mentions(prompt: str, subject: str) -> list[Characters]:
    """Where the subject stands as a whole word ("Iran", not "Iranian"), or failing that, anywhere."""
    text, pattern = _blanked(prompt), re.escape(subject)
    return whole_words(text, pattern) or [found.span() for found in re.finditer(pattern, text)]


def whole_words(text: str, pattern: str) -> list[Characters]:
    """The matches of a regular expression that neither start nor end inside a word."""

    def inside_word(cut: int) -> bool:
        return cut > 0 and len(_WORD_CHARACTER.findall(text[cut - 1 : cut + 1])) == 2

    spans = (found.span() for found in re.finditer(pattern, text))
    return [span for span in spans if not any(map(inside_word, span))]


def _blanked(prompt: str) -> str:
    return ANSWER_MARK.sub(lambda mark: "\0" * len(mark[0]), prompt)
