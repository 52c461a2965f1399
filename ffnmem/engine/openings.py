"""Find the prefixes that variants of a causal model share, so that each prefix is computed once.

A variant's opening is the longest prefix of its tokens whose states it could share with another variant.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from operator import eq

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from ffnmem.engine.kv_cache import Trunk
from ffnmem.engine.variants import Change, Variant, in_force
from ffnmem.model.language_model import Model


@dataclass(frozen=True)
class Opening:
    """A variant's shareable prefix, `ids`. Two variants share tokens only if their `changes` are equal."""

    ids: tuple[int, ...]
    changes: tuple[Hashable, ...] = ()

    def in_common(self, other: "Opening") -> int:
        same = takewhile(bool, map(eq, self.ids, other.ids))
        return sum(same) if self.changes == other.changes else 0


def opening_of(model: Model, variant: Variant) -> Opening:
    """The variant's opening, which ends before the answer and before the first change, cut or read.

    The exception is a change that only scales activations, at consecutive positions from 0. The opening may
    cover those positions, and records that change in `changes`.
    """
    prompt, changes = variant.prompt, []
    if not model.shares_prefix or prompt.noise is not None:
        return Opening(())
    stop = min(prompt.answer, default=len(prompt) - 1)
    forced = in_force(model, prompt) if model.in_force else ()
    for step in chain(forced, variant.changes, variant.cuts, variant.reads):
        first = min(step.positions, default=stop)
        if not first and isinstance(step, Change) and step.shift is None and isinstance(step.scale, float):
            stop = min(stop, next((n for n, at in enumerate(step.positions) if n != at), len(step.positions)))
            stop = stop if sorted(step.positions) == list(step.positions) else 0
            units = None if step.units is None else np.asarray(step.units, dtype=int).tobytes()
            changes.append((step.site, step.layer, step.stage, step.scale, units))
        else:
            stop = min(stop, first)
    return Opening(prompt.ids[:stop], tuple(changes))


@dataclass(frozen=True)
class KeptOpenings:
    """Unchanged openings that were computed before. Each has a row of the trunk's `slots`."""

    ids: Sequence[tuple[int, ...]]
    trunk: Trunk


@dataclass
class Sharing:
    """A plan of which tokens are computed once for several variants, and of their slots in a trunk.

    A variant shares the positions before its `start`. `stages` are run in order, because later tokens attend
    to earlier ones. Each stage lists the token ranges to compute, as (variant, start, stop). `size` is the
    number of slots in use.
    """

    slots: Int[ndarray, "variant position"]
    start: Int[ndarray, " variant"]
    size: int = 0
    stages: list[list[tuple[int, int, int]]] = field(default_factory=list)

    def take(self, variants: Sequence[int], start: int, stop: int) -> None:
        """Give new slots to a stretch that the variants share."""
        self.slots[variants, start:stop] = self.size + np.arange(stop - start)
        self.size += stop - start


def share(model: Model, variants: Sequence[Variant], kept: KeptOpenings | None, pass_cost: int) -> Sharing:
    """Plan the sharing by descending the prefix tree of the variants' openings, one level for each stage.

    A level needs one more forward pass, so the descent stops when it would save no more than `pass_cost`
    tokens.
    """
    shape = len(variants), max(len(variant.prompt) for variant in variants)
    sharing = Sharing(np.full(shape, -1), np.zeros(shape[0], dtype=int))
    openings = [opening_of(model, variant) for variant in variants]
    if not any(own.ids for own in openings):
        return sharing
    ids = _padded([own.ids for own in openings], shape[1])
    if kept:
        _reuse(sharing, kept, ids, np.array([not own.changes for own in openings]))
    alike = defaultdict(list)
    for number in sorted(range(shape[0]), key=lambda number: openings[number].ids):
        start = sharing.start[number]
        alike[openings[number].changes, start and sharing.slots[number, start - 1] + 1].append(number)
    groups = [np.array(own) for own in alike.values() if len(own) > 1]
    while groups:
        nodes = [node for own in groups for node in _nodes(own, ids, int(sharing.start[own[0]]))]
        if sum((len(own) - 1) * (stop - start) for own, start, stop in nodes) <= pass_cost:
            break
        for own, start, stop in nodes:
            sharing.take(own.tolist(), start, stop)
            sharing.start[own] = stop
        sharing.stages.append([(int(own[0]), start, stop) for own, start, stop in nodes])
        groups = [own for own, *_ in nodes]
    return sharing


def _padded(ids: Sequence[tuple[int, ...]], length: int) -> Int[ndarray, "opening position"]:
    return np.array([(own + (-1,) * length)[:length] for own in ids])


def _in_common(ours: Int[ndarray, "*many position"], theirs: Int[ndarray, "*many position"]) -> ndarray:
    return np.logical_and.accumulate((ours == theirs) & (ours >= 0), axis=-1).sum(-1)


def _reuse(
    sharing: Sharing, kept: KeptOpenings, ids: Int[ndarray, "variant position"], plain: ndarray
) -> None:
    """Give each `plain` variant, whose opening is unchanged, the longest prefix that `kept` holds for it."""
    common = np.stack([_in_common(ids, own) for own in _padded(kept.ids, ids.shape[1])]) * plain
    sharing.start[:], sharing.size = common.max(0), kept.trunk.size
    variants, positions = np.nonzero(np.arange(ids.shape[1]) < sharing.start[:, None])
    sharing.slots[variants, positions] = kept.trunk.slots[common.argmax(0)[variants], positions]


def _nodes(
    group: Int[ndarray, " member"], ids: Int[ndarray, "variant position"], start: int
) -> list[tuple[Int[ndarray, " member"], int, int]]:
    """Split a sorted group of variants into runs that share their tokens from `start` to some stop.

    Returns (members, start, stop) for each run. Among the splits that save at least half as many tokens as
    the best split, the one with the largest runs is chosen, since it leaves the most for the next level to
    share.
    """
    common = _in_common(ids[group[1:]], ids[group[:-1]])

    def runs(least: int) -> list[list[int]]:
        return np.flatnonzero(np.diff(np.r_[False, common >= least, False])).reshape(-1, 2).tolist()

    cuts = [
        [(group[a : b + 1], start, int(common[a:b].min())) for a, b in runs(least)]
        for least in np.unique(common[common > start])
    ]
    saved = [sum((len(own) - 1) * (stop - start) for own, _, stop in cut) for cut in cuts]
    return next((cut for cut, own in zip(cuts, saved, strict=True) if 2 * own >= max(saved)), [])
