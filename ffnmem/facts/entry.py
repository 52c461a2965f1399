"""`Entry`, the record that every reader of facts yields."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ffnmem.facts.cells import Row
from ffnmem.facts.fact import Fact

# Counts of the rows that were left out, keyed by the reason as the log words it.
Dropped = Counter[str]
DUPLICATES = "exact duplicates"
MAX_ROWS = 1_000_000


@dataclass(frozen=True)
class Entry:
    """A fact, its place in the source, and what a rewrite adds to it.

    `numbered` says that the id merely numbers the row, so that an equal row with another id is a duplicate.
    `correction` says that the new answer is the true one. The other fields are those of `Rewrite`.
    """

    place: str
    fact: Fact
    new_answer: str | None = None
    neighbors: tuple[Fact | str, ...] = ()
    new_aliases: tuple[str, ...] = ()
    portability: tuple[Fact, ...] = ()
    case: str | None = None
    insertion: bool = False
    correction: bool = False
    numbered: bool = False


def all_rows(rows: Iterable[Row], name: object, dropped: Dropped) -> list[Row]:
    """The rows that aren't empty. Raises if there are more rows than the limit allows."""
    kept: list[Row] = []
    for row in rows:
        if row.empty:
            dropped["empty rows"] += 1
        else:
            kept.append(row)
            check_rows(name, len(kept))
    return kept


def check_rows(name: object, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{name} has more than {MAX_ROWS:,} rows, which is the limit.")
