"""The prompts from which an edit learns: a rewrite's own, bare and after unrelated text.

A rewrite's own paraphrases and neighbours take no part, so that they can test the edit.
"""

import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ffnmem.editing.covariance import Ordinary
from ffnmem.facts.fact import Fact
from ffnmem.facts.rewrite import Rewrite
from ffnmem.facts.wording import fill, is_chinese
from ffnmem.model.prompts import Prompt, first_prompt
from ffnmem.validation import as_list

Rewrites = Rewrite | Iterable[Rewrite]

_PREFIX_TOKENS = (5, 10)
# A chat model repeats the subject in its reply, and an edit must not make it name another.
_NAMING = {False: "You asked about [X]. The history of", True: "你问的是[X]。下面介绍"}
# What would read as a prompt's mark, or is only part of a character.
_NOT_PROSE = re.compile(r"[\[\]{}<>_［］【】｛｝＿\ufffd\s]+")


@dataclass(frozen=True, eq=False)
class Lesson:
    """The training data for all the rewrites of one subject.

    Rewrites of one subject share a lesson because they share a key, and one key can have only one value.
    `prompts` end in the new answers, and `bare` lists those of them that have no prefix.

    The edit must not change the predictions after two further kinds of prompt. `essence` holds ROME's "[X] is
    a". For a chat model, `naming` holds a prompt after which the model repeats the subject's name.
    """

    rewrites: tuple[Rewrite, ...]
    prompts: tuple[Prompt, ...]
    bare: tuple[Prompt, ...]
    essence: tuple[Prompt, ...] = ()
    naming: tuple[Prompt, ...] = ()

    @property
    def subject(self) -> str:
        return subject_of(self.rewrites[0])

    @cached_property
    def sites(self) -> list[list[Prompt]]:
        """The prompts in groups, here called sites, each of which gets one mean key and one target.

        Prompts that mention the subject equally often form one group. Prompts whose subject is only the token
        at position 0 are written to at position 1 instead, so they are grouped by their first two tokens.
        """
        groups: dict[object, list[Prompt]] = {}
        for prompt in sorted(self.prompts, key=_opens_text):
            kind = prompt.ids[:2] if _opens_text(prompt) else prompt.subject and len(write_positions(prompt))
            groups.setdefault(kind, []).append(prompt)
        return list(groups.values())


def subject_of(rewrite: Rewrite) -> str:
    return str(rewrite.fact.subject or rewrite.fact.id)


def write_at(prompt: Prompt) -> int:
    """The subject's last token or, if that is a text's very first, the next one.

    A causal model parks its attention on the first position, whose state is huge and nearly the same for any
    token. Writing there does nothing, or breaks every text.
    """
    return min(1, len(prompt) - 1) if _opens_text(prompt) else prompt.positions("subject_last")[0]


def write_positions(prompt: Prompt) -> list[int]:
    """`write_at`, after the ends of the subject's earlier mentions: new weights act there as well."""
    last = write_at(prompt)
    return [mention[-1] for mention in prompt.mentions if 0 < mention[-1] < last] + [last]


def _opens_text(prompt: Prompt) -> bool:
    return prompt.subject == (0,)


def as_rewrites(rewrites: Rewrites) -> list[Rewrite]:
    """One rewrite or any iterable of them, as a list without repeats or contradictions."""
    listed = as_list(rewrites)
    if not listed:
        raise ValueError("No rewrites were given.")
    answers: dict[str, str] = {}
    for rewrite in listed:
        if not isinstance(rewrite, Rewrite):
            raise ValueError(f"Expected Rewrite(fact, new_answer), not {rewrite!r:.80}.")
        prompt = rewrite.fact.prompts[0]
        if answers.setdefault(prompt, rewrite.new_answer) != rewrite.new_answer:
            raise ValueError(
                f"{prompt!r} is given two new answers: {answers[prompt]!r}, {rewrite.new_answer!r}."
            )
    return list(dict.fromkeys(listed))


def lessons(ordinary: Ordinary, rewrites: Sequence[Rewrite], *, prefixes: int, seed: int) -> list[Lesson]:
    """One lesson a subject, in which each rewrite's prompt stands bare and after each of `prefixes` texts."""
    model = ordinary.model
    openings = {chinese: _prefixes(ordinary, prefixes, seed, chinese) for chinese in (False, True)}
    by_subject: dict[str, list[Rewrite]] = {}
    for rewrite in rewrites:
        by_subject.setdefault(subject_of(rewrite), []).append(rewrite)

    def after(prefix: str, wording: str, fact: Fact) -> Prompt:
        return first_prompt(model, replace(fact, prompt=wording, paraphrases=()).with_lead_in(prefix))

    def lesson(own: list[Rewrite]) -> Lesson:
        prompts, bare = [], []
        for fact in (replace(rewrite.new_fact, aliases=()) for rewrite in own):
            first = first_prompt(model, fact)
            wording = (fact.prompt, *fact.paraphrases)[first.wording]
            chinese = is_chinese(fill(wording, fact.answer, fact.subject).text)
            prompts += [first, *(after(prefix, wording, fact) for prefix in openings[chinese])]
            bare.append(first)
        taught = Lesson(tuple(own), tuple(prompts), tuple(bare))
        if not first.subject:
            return taught

        def about(wording: str, answer: str) -> Prompt:
            asked = Fact(wording, answer, subject=fact.subject)
            prompt = first_prompt(model, asked)
            return after(openings[chinese][0], wording, asked) if _opens_text(prompt) else prompt

        essence = about("[X]是一个", "人") if chinese else about("[X] is a", "a")
        if model.masked or model.vocabulary.template is None:
            return replace(taught, essence=(essence,))
        return replace(taught, essence=(essence,), naming=(about(_NAMING[chinese], str(fact.subject)),))

    return [lesson(own) for own in by_subject.values()]


def _prefixes(ordinary: Ordinary, count: int, seed: int, chinese: bool) -> list[str]:
    """The first tokens of ordinary texts, in the prompt's script if there are any, with a full stop."""
    texts = [
        text for text in ordinary.excerpts if len(text.spans) >= max(_PREFIX_TOKENS)
    ] or ordinary.excerpts
    texts = [text for text in texts if is_chinese("".join(text.tokens)) == chinese] or texts
    drawn = random.Random(int(seed)).sample(texts, min(count, len(texts)))
    prefixes = []
    for number in range(count):
        text = drawn[number % len(drawn)]
        spans = text.spans[: _PREFIX_TOKENS[number % len(_PREFIX_TOKENS)]]
        words = _NOT_PROSE.sub(" ", text.sentence[spans[0][0] : spans[-1][1]]).strip()
        prefixes.append(words + ("。" if chinese else ". "))
    return prefixes
