"""What every reader yields."""

from collections import Counter
from dataclasses import dataclass

from ffnmem.facts.fact import Fact

# How much was left out, by the reason that the message gives.
Dropped = Counter[str]
DUPLICATES = "exact duplicates"
EMPTY = "empty rows"


@dataclass(frozen=True)
class Entry:
    """A fact, its place in the source, and what a rewrite adds to it.

    `numbered` says that the id merely numbers the row, so that an equal row with another id is a duplicate.
    """

    place: str
    fact: Fact
    new_answer: str | None = None
    neighbors: tuple[Fact | str, ...] = ()
    numbered: bool = False
