"""Cutting a job into chunks of some seconds' work, and computing those that its folder lacks."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Protocol

import xxhash

from ffnmem.progress import progress
from ffnmem.runs import notices, store
from ffnmem.runs.job import Job, Outcome
from ffnmem.splitting import concatenate
from ffnmem.validation import check_result

SECONDS = 5.0
LONGEST_SECONDS = 60.0
GROWTH = 16
OVERHEAD = 0.02
# Once this many items have been computed, their rows are used to estimate the size of the whole table.
TELLING = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    path: Path
    piece: Any
    count: int
    weight: int


class Executor(Protocol):
    @property
    def width(self) -> int:
        """How many chunks can be computed at once."""

    def compute(self, job: Job, model: Any, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, Outcome]]:
        """Yield outcomes in any order, asking for a chunk only when there is room for it."""

    def close(self) -> None: ...


class InProcess:
    width = 1

    def compute(self, job: Job, model: Any, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, Outcome]]:
        return ((chunk, job.compute(model, chunk.piece)) for chunk in chunks)

    def close(self) -> None:
        pass


class Pace:
    """Chooses the weight of the next chunk from the times that earlier chunks took.

    A chunk's weight is its number of items or, for a corpus, of characters. A chunk should take `SECONDS`.
    The fixed cost of a call is estimated by comparing the lightest chunk with the heaviest. If there is such
    a cost, chunks grow until it is the share `OVERHEAD` of their time, or until they take `LONGEST_SECONDS`.
    """

    def __init__(self) -> None:
        self.budget = 1.0
        self._extremes: list[tuple[int, float]] = []

    def record(self, weight: int, seconds: float) -> None:
        seen = [*self._extremes, (weight, seconds)]
        self._extremes = [min(seen), max(seen)]
        (light, light_seconds), (heavy, heavy_seconds) = self._extremes
        fixed = 0.0
        if heavy > light:
            fixed = light_seconds - light * max(heavy_seconds - light_seconds, 0) / (heavy - light)
        target = max(SECONDS, min(fixed / OVERHEAD, LONGEST_SECONDS), 3 * fixed)
        factor = max(target / max(seconds, 1e-9), 0 if heavy > light else 2)
        # One quick item says little about the others, but a dozen say a lot.
        self.budget = weight * min(factor, GROWTH * weight)


@dataclass(frozen=True)
class Finished:
    """All the chunks of a job, in input order, the number of items, a stream's hash, and the devices used."""

    paths: list[Path]
    count: int
    stream_hash: str
    devices: set[str]


def complete(job: Job, model: Any, folder: Path, executor: Executor, label: str) -> Finished:
    """Compute and save the chunks that `folder` lacks. The caller holds the folder's lock."""
    for leftover in folder.glob(".*.tmp"):
        leftover.unlink()
    items = job.items()
    total = len(items) if isinstance(items, Sized) else None
    pace = Pace()
    counts: dict[Path, int] = {}
    devices = set()
    texts = xxhash.xxh3_64()
    messages: list[tuple[int, notices.Notices]] = []
    rows = computed = 0

    def budget() -> float:
        wanted = max(pace.budget, job.splitting.fewest)
        # Several chunks for each worker, so that none is left idle at the end.
        return min(wanted, total / (4 * executor.width)) if total and executor.width > 1 else wanted

    with progress(label, total) as advance:

        def missing() -> Iterator[Chunk]:
            for chunk in _cut(job, items, folder, budget):
                counts[chunk.path] = chunk.count
                for text in chunk.piece if job.splitting.stream else ():
                    texts.update(ascii(text).encode())
                if store.intact(chunk.path):
                    advance(chunk.count)
                else:
                    yield chunk

        for chunk, outcome in executor.compute(job, model, missing()):
            store.write(chunk.path, outcome.content)
            if outcome.seconds is not None:
                pace.record(chunk.weight, outcome.seconds)
            devices.add(outcome.device)
            messages.append((chunk.count, outcome.notices))
            advance(chunk.count)
            # A verb sees one chunk, so it can't tell that the whole table would exhaust memory.
            rows, computed = rows + outcome.rows, computed + chunk.count
            if total and computed >= TELLING and job.splitting.merge is concatenate:
                check_result(rows * total // computed)
    for line in notices.merged(messages, items if isinstance(items, list) else [], len(counts)):
        log.warning("%s: %s", label, line)
    return Finished(list(counts), sum(counts.values()), texts.hexdigest(), devices)


def _cut(job: Job, items: Iterable[Any], folder: Path, budget: Callable[[], float]) -> Iterator[Chunk]:
    """Follow the cuts of the saved chunks, and fill the gaps between them with chunks of `budget()`."""
    ranges = (re.fullmatch(r"(\d+)-(\d+)-\w+\.zip", path.name) for path in sorted(folder.iterdir()))
    saved = {int(found[1]): int(found[2]) for found in ranges if found}
    forbidden = _inside_groups(items, job.splitting.together) if job.splitting.together else set()
    remaining = iter(items)
    start = 0
    while True:
        taken = list(islice(remaining, max(saved.get(start, 0) - start, 0)))
        if not taken:
            room = budget()
            for item in remaining:
                taken.append(item)
                room -= _weight(job, item)
                stop = start + len(taken)
                if (room < 1 or stop in saved) and stop not in forbidden:
                    break
        if not taken:
            return
        # A stream can't be hashed beforehand, so each of its chunks is known by its own texts.
        mark = store.checksum(ascii(taken).encode()) if job.splitting.stream else folder.name
        path = folder / f"{start:09}-{start + len(taken):09}-{mark}.zip"
        yield Chunk(path, job.piece(start, taken), len(taken), sum(_weight(job, item) for item in taken))
        start += len(taken)


def _weight(job: Job, item: Any) -> int:
    return len(item) + 1 if job.splitting.stream else 1


def _inside_groups(items: Iterable[Any], key: Callable[[Any], Any]) -> set[int]:
    """The cuts that would part two items with the same key."""
    keys = [key(item) for item in items]
    last = {name: index for index, name in enumerate(keys)}
    reach = accumulate((last[name] for name in keys), max)
    return {index + 1 for index, furthest in enumerate(reach) if furthest > index}
