"""Tell from a prompt alone what its subject is, and whether it asks for a bundled fact."""

import re
from functools import cache

from ffnmem.facts.bundled import read_bundled
from ffnmem.facts.fact import Fact
from ffnmem.facts.phrases import is_content, phrases, shape_of
from ffnmem.facts.wording import ANSWER_MARK, fill_subject, is_chinese, mark_subject, whole_words

# Each rewrite keeps the meaning, so two wordings that come out the same ask the same thing.
_REWRITES = [
    (r"\bthe\b ?|^请问", ""),
    (r"(?: ?\[y\])?[.。?？\s]*$", ""),
    (r"^what's\b", "what is"),
    (
        r"^(?:in |on )?(?:what|which) (country|continent|city) is \[x\](?: located)?(?: in| on)?$",
        r"\1 where [x] is",
    ),
    (r"^\[x\] is (?:located |a city )?[io]n (country|continent|city) of$", r"\1 where [x] is"),
    (r"^(?:what|which) language (?:is spoken|do people speak) in \[x\]$", "main language spoken in [x] is"),
    (r"^(?:what|which) currency is used in \[x\]$", "currency of [x] is"),
    (r"^(?:what|which)(?: city| language| currency)? (is|was) (.*)", r"\2 \1"),
    (r"^\[x\]'s (.*) (is|was)$", r"\1 of [x] \2"),
    (r"^\[x\](?:在|位于|属于)哪个(国家|城市|大洲)$", r"[x]所在的\1是"),
    (r"(?:是|在)(?:什么|哪里|哪儿|哪[个座种](?:城市|国家|语言)?)$", "是"),
]
_TITLE = re.compile("《([^《》]+)》")
_OWNER = re.compile(
    r"(?:请问)?([^\W的是在最]{1,12}?)"
    r"(?:(?:所在|人[说讲]|人?使用|创作|发明)?的(?!人)[^\W的]+?(?:是|位于|在|为|叫)|位于|(?:出生|成立|诞生|毕业)[于在])"
)
_OF = re.compile(
    r"(?i)(?:the (?:[\w-]+ ){1,3}?(?:of|for) (?:the )?(?P<stated>[\w .'-]+?) (?:is|was)(?: the| an?| called)?"
    r"|(?:what|who|which)(?:'s| is| was) the (?:[\w-]+ ){1,3}?(?:of|for) (?:the )?(?P<asked>[\w .'-]+?) ?\?)"
    r"[ \0.]*"
)


def bundled_match(prompt: str, subject: str | None) -> Fact | None:
    """The bundled fact that has the prompt among its wordings, but for case, articles and question form."""
    text = fill_subject(prompt, subject)
    for name, facts in _by_subject().items():
        if subject in (None, name) and whole_words(text, re.escape(name)):
            asked = _normal_form(text, name)
            found = [fact for fact in facts if asked in (_normal_form(own, name) for own in fact.prompts)]
            if len(found) == 1:
                return found[0]
    return None


def evident_subject(prompt: str, answer: str | None) -> str | None:
    """A title in 《》, the X of "X的…是" or of "The … of X is", the one name, or the one bundled subject."""
    text = ANSWER_MARK.sub("\0", prompt)
    match = _OWNER.match(text) if is_chinese(text) else _OF.fullmatch(text)
    owners = [owner for owner in (match.groups() if match else ()) if owner and _is_one_phrase(owner)]
    names = [text[a:b] for a, b in phrases(text, (0, len(text))) if shape_of(text[a:]) == "name"]
    bundled = [name for name in _by_subject() if whole_words(text, re.escape(name))]
    longest = [name for name in bundled if not any(name != other and name in other for other in bundled)]
    for found in (_TITLE.findall(text), owners, names, longest):
        if len(others := set(found) - {answer}) == 1:
            return others.pop()
        if others:  # "Lyon is to France as" has no one subject.
            return None
    return None


def _is_one_phrase(text: str) -> bool:
    if is_chinese(text):
        return is_content(text)
    return list(phrases(text, (0, len(text)))) == [(0, len(text))]


@cache
def _by_subject() -> dict[str, list[Fact]]:
    facts: dict[str, list[Fact]] = {}
    for fact in read_bundled(None):
        facts.setdefault(str(fact.subject), []).append(fact)
    return facts


def _normal_form(wording: str, subject: str) -> str:
    text = " ".join(
        ANSWER_MARK.sub("[Y]", mark_subject(wording, subject)).casefold().replace("’", "'").split()
    )
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text).strip()
    return text
