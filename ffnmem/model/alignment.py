"""Match the positions of two prompts of unequal length."""

from itertools import pairwise

import numpy as np

from ffnmem.model.places import At, Span
from ffnmem.model.prompts import Passage

Mention = tuple[int, ...]


def align(target: Passage, source: Passage) -> list[int]:
    """For each position of `target`, the position of `source` that plays the same role.

    The n-th answer position is matched with the n-th. The subject's mentions are paired in order of their
    distance from the answer. Within each mention, and each stretch of text around the mentions, the first
    tokens are matched, the last tokens are matched, and the tokens in between are spread evenly.
    """
    (own_before, own_after), (before, after) = _mentions_by_side(target), _mentions_by_side(source)
    pairs = [*zip(own_before, before, strict=False), *zip(own_after, after, strict=False)]
    parts = _parts(target, [own for own, _ in pairs]), _parts(source, [other for _, other in pairs])
    matched: list[int] = []
    for (start, end), (first, last) in zip(*parts, strict=True):
        matched += _spread(end - start, min(first, max(last - 1, 0)), max(last - 1, 0))
    if pairs:
        for position, like in zip(target.subject, _subjects(target, source), strict=True):
            matched[position] = like
    for n, position in enumerate(target.answer):
        matched[position] = source.answer[min(n, len(source.answer) - 1)]
    return matched


def matching(target: Passage, source: Passage, at: At) -> list[int]:
    """The positions of `source` that stand for the target's positions `at`."""
    if at == "subject" and source.positions(at):
        return _subjects(target, source)
    if at == "subject_last" or (isinstance(at, Span) and at.text in source.sentence):
        own = source.positions(at)
        return [own[n] for n in _spread(len(target.positions(at)), 0, len(own) - 1)]
    matched = align(target, source)
    return [matched[position] for position in target.positions(at)]


def counterparts(own: Passage, other: Passage) -> list[int]:
    """For each position of `other`, which is `own` with another answer, the like position of `own`."""
    last, longer = own.answer[-1], len(other) - len(own)
    return [min(p, last) if p <= other.answer[-1] else p - longer for p in range(len(other))]


def _spread(count: int, first: int, last: int) -> list[int]:
    return np.linspace(last, first, count)[::-1].round().astype(int).tolist()


def _mentions_by_side(prompt: Passage) -> tuple[list[Mention], list[Mention]]:
    """The subject's mentions before the answer and after it, the nearest first."""
    before = [own for own in prompt.mentions if own[0] <= prompt.answer[0]]
    return before[::-1], prompt.mentions[len(before) :]


def _subjects(target: Passage, source: Passage) -> list[int]:
    """The source's position for each of the target's subject. Mentions left over take its outermost one."""
    matched: dict[int, int] = {}
    for mentions, others in zip(_mentions_by_side(target), _mentions_by_side(source), strict=True):
        for n, own in enumerate(mentions):
            other = others[min(n, len(others) - 1)] if others else source.last_mention
            matched.update(zip(own, _spread(len(own), other[0], other[-1]), strict=True))
    return [matched[position] for position in target.subject]


def _parts(prompt: Passage, mentions: list[Mention]) -> list[tuple[int, int]]:
    cuts = [0, prompt.answer[0], prompt.answer[-1] + 1, len(prompt)]
    return list(pairwise(sorted(cuts + [cut for own in mentions for cut in (own[0], own[-1] + 1)])))
