"""Load facts from wherever they are kept."""

from collections.abc import Iterable

from ffnmem.errors import check_choice
from ffnmem.facts.bundled import read_bundled
from ffnmem.facts.fact import Fact
from ffnmem.facts.selection import of_relations, sample


def load_facts(
    source: str,
    *,
    relations: str | Iterable[str] | None = None,
    language: str | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> list[Fact]:
    """Read facts, keep those of the given relations and language, and sample `limit` evenly over relations."""
    check_choice("source", source, ["bundled"])
    return sample(of_relations(list(read_bundled(language)), relations), limit, seed)
