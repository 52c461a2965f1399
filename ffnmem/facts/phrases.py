"""Find names, numbers and other content words in English and Chinese text, by rules of thumb."""

import re
from collections.abc import Iterator
from typing import Literal

from ffnmem.facts.wording import Characters, is_chinese

Shape = Literal["name", "number", "word"]

# Words that are not an answer by themselves. Linking words tend to come just before one.
_FUNCTION_WORDS = """a about above according after again all also although am an and another any are around as
at based be because been before being between both but by can certainly could course did do does during each
for from had has have he hello her here him his how however i if in into is it its just many may me more most
much must my name near no none nor not nothing now of oh ok okay on one only or other our out over please
same she should since so some something such sure tell than that the their them then there these they this
those though through to too under unfortunately up upon very was we well were what when where whether which
while who whom whose why will with would yes you your
think believe guess suppose know"""
_LINKING_WORDS = """actually answer approximately called city commonly considered country currently generally
known located mainly named official officially often primarily primary question
situated spoken still usually widely"""
_EMPTY = {*_FUNCTION_WORDS.split(), *_LINKING_WORDS.split()}
_EMPTY_CHINESE = re.compile(
    "谁|什么|哪|怎|多少|如下|以下|这|那|此|[吗呢吧]$|^(?:[我你他她它您]们?|自己|一[个位种名]|[的了是在不有和人一之其为该等上下中内])$"
)
_LINK_CHINESE = re.compile("位于|属于|来自|叫[做作]?|称为|是在?|为|在|由|于|：")

_LETTER = r"[^\W\d_\u2e80-\u9fff]"
_WORD = re.compile(
    rf"(?:{_LETTER}\.){{2,}}|\d+(?:[.,]\d+)*(?!{_LETTER})|\d*{_LETTER}(?:{_LETTER}|\d|[-'’](?!s\b){_LETTER})*"
)
_IN_NAME = re.compile(r" (?:(?:of(?: the)?|da|de|del|di|du|la|le|van|von|der|bin|al|el|es|am|upon|y|&) )*")
_TITLE = r"\b(?:[A-Z]|Mrs?|Ms|Dr|St|Mt|Jr|Sr)"
_SENTENCE_END = re.compile(rf"{_TITLE}\.|([.!?][\"”*]*(?=\s|$)|[。！？\n])")
_ASKS_FOR: dict[Shape, str] = {
    "number": r"\b(?:when|(?:what|which|the) year)\b|哪一?年",
    "name": r"^\W*(?:who|whom|where)\b|\b(?:what|which) (?:city|country|continent|state|company|language)\b"
    r"|\b(?:capital|(?:largest|biggest) city|author|founder|president|inventor|CEO|language) of\b",
}
_MOST_WORDS, _MOST_CHARACTERS = 3, 12


def shape_of(answer: str) -> Shape:
    """The shape of the text's first word. A name has a capital in its first letters, as iPhone does."""
    if answer[0].isdigit():
        return "number"
    return "name" if answer[0].isupper() or re.match("[a-z]{1,3}[A-Z]", answer) else "word"


def asked_shape(prompt: str) -> Shape | None:
    """The shape of answer that an English prompt plainly asks for: a name after "who" or "capital"."""
    return next((shape for shape, cue in _ASKS_FOR.items() if re.search(cue, prompt, re.IGNORECASE)), None)


def words_of(text: str) -> set[str]:
    return {word.casefold() for word in _WORD.findall(text)}


def is_content(phrase: str) -> bool:
    """Whether a phrase could be an answer, as "Paris" and 杭州 could, and "the" and 谁 could not."""
    if is_chinese(phrase):
        return phrase.isalnum() and not _EMPTY_CHINESE.search(phrase)
    return not all(map(_is_empty, _WORD.findall(phrase)))


def changes_script(text: str, like: str) -> bool:
    """Whether `text` has traditional Chinese characters though `like` has only simplified ones.

    The GB 2312 character set holds the simplified characters that are in common use, and no others.
    """

    def simplified(own: str) -> bool:
        return all(char.encode("gb2312", "ignore") for char in own if is_chinese(char))

    return is_chinese(like) and simplified(like) and not simplified(text)


def sentences(text: str, start: int = 0) -> Iterator[Characters]:
    for end in [*(found.end() for found in _SENTENCE_END.finditer(text, start) if found[1]), len(text)]:
        if text[start:end].strip():
            yield start, end
        start = end


def is_modifier(text: str, span: Characters, prompt: str) -> bool:
    """Whether a phrase only describes a noun that the prompt lacks, as in "a Nordic country"."""
    noun = re.match(" ([a-z]+)", text[span[1] :])
    article = re.search(r"(?i)\b(?:an?|the) $", text[: span[0]])
    return bool(article and noun and noun[1] not in {*_FUNCTION_WORDS.split(), *words_of(prompt)})


def first_sentence(text: str) -> str:
    return text[slice(*next(sentences(text), (0, 0)))].strip()


def phrases(text: str, within: Characters) -> Iterator[Characters]:
    """The whole names, the numbers and the runs of other content words in a stretch of text."""
    run: list[re.Match[str]] = []
    for word in _WORD.finditer(text, *within):
        possessive = word[0] == "s" and text[word.start() - 1 : word.start()] in ("'", "’")
        if possessive or (_is_empty(word[0]) and not (run and word[0][0].isupper())):
            continue
        if run and shape_of(run[0][0]) == "name" and _IN_NAME.fullmatch(text, run[-1].end(), word.end() + 1):
            continue  # a particle, such as "da"
        if run and not _goes_on(text, run, word):
            yield run[0].start(), run[-1].end()
            run = []
        if run or not _is_empty(word[0]):
            run.append(word)
    if run:
        yield run[0].start(), run[-1].end()


def chinese_phrases(text: str, within: Characters) -> Iterator[Characters]:
    """Each short clause's end: what follows its last linking word, such as 是, or else all of it."""
    for clause in re.compile(r"[\w·：]+").finditer(text, *within):
        start = max(
            (link.end() for link in _LINK_CHINESE.finditer(text, *clause.span())), default=clause.start()
        )
        found = re.match("[^的所]*", text[start : clause.end()])
        if found and 0 < len(found[0]) <= _MOST_CHARACTERS and is_content(found[0].replace("·", "")):
            yield start, start + len(found[0])


def _is_empty(word: str) -> bool:
    acronym = len(word) > 1 and word.isupper()  # US, WHO
    stem, *ending = re.split("['’]", word.casefold())
    return not acronym and (stem in _EMPTY or ending == ["t"])


def _goes_on(text: str, run: list[re.Match[str]], word: re.Match[str]) -> bool:
    shape, between = shape_of(run[0][0]), text[run[-1].end() : word.start()]
    if shape != shape_of(word[0]) or shape == "number":
        return False
    if shape == "word":
        return between == " " and len(run) < _MOST_WORDS
    initial = between == ". " and re.fullmatch(_TITLE, run[-1][0]) and not _is_empty(word[0])
    return bool(initial or (_IN_NAME.fullmatch(between) and word[0] != "I"))
