"""The text rules of a prompt: where its subject and its answer stand, and how they are spaced."""

import re
from dataclasses import dataclass

# Also as people type them: full-width, or in lower case where that isn't an index such as a[x].
_OPEN, _CLOSE, _NO_INDEX = r"[\[［【]", r"[\]］】]", r"(?<![A-Za-z0-9\])])"
SUBJECT_MARK = re.compile(f"{_OPEN}X{_CLOSE}|{_NO_INDEX}{_OPEN}x{_CLOSE}|[{{｛](?:subject)?[}}｝]")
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


@dataclass(frozen=True)
class Sentence:
    """A prompt with its subject and answer filled in, and the characters that each one covers."""

    text: str
    answer: Characters
    subject: Characters | None

    @property
    def answer_first(self) -> bool:
        """Whether the answer comes before its cue, so that a causal model can't use the wording."""
        before_subject = self.subject is not None and self.subject[0] >= self.answer[1]
        return before_subject or not self.text[: self.answer[0]].strip()

    @property
    def ended(self) -> str:
        """The text, with a full stop if the answer is last: a masked model would predict one instead."""
        if self.text[self.answer[1] :].strip():
            return self.text
        return self.text.rstrip() + ("。" if is_chinese(self.text[: self.answer[0]] or self.text) else ".")


def fill_subject(prompt: str, subject: str | None) -> str:
    """The prompt with the subject in place of its mark."""
    return prompt if subject is None else SUBJECT_MARK.sub(lambda _: subject, prompt)


def mark_subject(prompt: str, subject: str) -> str:
    """The prompt with `[X]` wherever it names the subject, so that another subject can take its place."""
    if SUBJECT_MARK.search(prompt):
        return prompt
    for start, end in reversed(mentions(prompt, subject)):
        prompt = f"{prompt[:start]}[X]{prompt[end:]}"
    return prompt


def fill(prompt: str, answer: str, subject: str | None) -> Sentence:
    """Write out the sentence. A repeated subject is taken at its last mention before the answer."""
    before, after = [*ANSWER_MARK.split(prompt if subject is None else mark_subject(prompt, subject)), ""][:2]
    before = before.rstrip(" \t\u3000\xa0")
    head = fill_subject(before, subject)
    if head and not is_chinese(answer[0]) and not _OPENS.search(head):
        head += " "
    start, end = len(head), len(head) + len(answer)

    span = None
    if subject is not None:
        if marks := list(SUBJECT_MARK.finditer(before)):
            first = len(fill_subject(before[: marks[-1].start()], subject))
            span = (first, first + len(subject))
        elif mark := SUBJECT_MARK.search(after):
            span = (end + mark.start(), end + mark.start() + len(subject))
    return Sentence(head + answer + fill_subject(after, subject), (start, end), span)


def mentions(prompt: str, subject: str) -> list[Characters]:
    """Where the subject stands as a whole word ("Iran", not "Iranian"), or failing that, anywhere."""
    text = ANSWER_MARK.sub(lambda mark: "\0" * len(mark[0]), prompt)
    spans, start = [], text.find(subject)
    while start >= 0:
        spans.append((start, start + len(subject)))
        start = text.find(subject, start + len(subject))

    def inside_word(cut: int) -> bool:
        return cut > 0 and len(_WORD_CHARACTER.findall(text[cut - 1 : cut + 1])) == 2

    return [span for span in spans if not any(map(inside_word, span))] or spans
