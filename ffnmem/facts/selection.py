"""Choose among loaded facts: by relation, and an even sample."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

from ffnmem.facts.fact import Fact
from ffnmem.validation import as_list, check_choice


def of_relations(facts: list[Fact], relations: str | Iterable[str] | None) -> list[Fact]:
    if relations is None:
        return facts
    wanted = as_list(relations)
    if not wanted:
        raise ValueError("relations is empty. Name some, or leave it out to keep all.")
    known = dict.fromkeys(fact.relation for fact in facts if fact.relation is not None)
    if not known:
        raise ValueError("relations= was given, but these facts have no relations.")
    for relation in wanted:
        check_choice("relation", relation, known)
    return [fact for fact in facts if fact.relation in wanted]


def sample(facts: list[Fact], limit: int | None, seed: int) -> list[Fact]:
    """At most `limit` facts in their own order, drawn from each relation in turn.

    The draw follows a hash of the seed and the id without its language. So it ignores the order of the rows,
    a larger limit keeps the facts of a smaller one, and aligned sets give the same facts in each language.
    """
    if limit is None:
        return facts

    def lot(name: str | None) -> bytes:
        return hashlib.sha256(f"{seed} {name}".encode()).digest()

    by_relation = defaultdict(list)
    for fact in sorted(facts, key=lambda fact: (lot(fact.id.removesuffix(f"/{fact.language}")), fact.id)):
        by_relation[fact.relation, fact.language].append(fact)
    turns = sorted(
        (turn, lot(relation), language or "", fact.id)
        for (relation, language), group in by_relation.items()
        for turn, fact in enumerate(group)
    )
    chosen = {turn[-1] for turn in turns[:limit]}
    return [fact for fact in facts if fact.id in chosen]
