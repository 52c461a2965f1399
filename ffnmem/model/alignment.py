"""Match the positions of two prompts of unequal length."""

from itertools import pairwise

import numpy as np

from ffnmem.model.places import At, Span
from ffnmem.model.prompts import Passage


def align(target: Passage, source: Passage) -> list[int]:
    """For each position of `target`, the position of `source` that plays the same role.

    The n-th answer position meets the n-th. The subjects and the stretches around them meet first to first
    and last to last, and evenly between.
    """
    with_subject = all(p.subject for p in (target, source)) and _subject_first(target) == _subject_first(
        source
    )
    matched: list[int] = []
    for (start, end), (first, last) in zip(
        _parts(target, with_subject), _parts(source, with_subject), strict=True
    ):
        matched += _spread(end - start, min(first, max(last - 1, 0)), max(last - 1, 0))
    for n, position in enumerate(target.answer):
        matched[position] = source.answer[min(n, len(source.answer) - 1)]
    return matched


def matching(target: Passage, source: Passage, at: At) -> list[int]:
    """The positions of `source` that stand for the target's positions `at`."""
    if at in ("subject", "subject_last") or (isinstance(at, Span) and at.text in source.sentence):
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


def _subject_first(prompt: Passage) -> bool:
    return prompt.subject[0] <= prompt.answer[0]


def _parts(prompt: Passage, with_subject: bool) -> list[tuple[int, int]]:
    cuts = [0, prompt.answer[0], prompt.answer[-1] + 1, len(prompt)]
    if with_subject:
        cuts += [prompt.subject[0], prompt.subject[-1] + 1]
    return list(pairwise(sorted(cuts)))
