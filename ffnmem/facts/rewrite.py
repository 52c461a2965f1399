"""A rewrite: a fact and the answer that an edit should give it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

from ffnmem.facts.fact import Fact, Origin
from ffnmem.validation import as_list


@dataclass(frozen=True, init=False)
class Rewrite:
    """A fact, its new answer, and the neighbouring facts that must keep their answers.

    A neighbour given as a plain prompt takes the fact's old answer, as in CounterFact. `new_aliases` are
    other ways to write the new answer. `portability` holds the facts that should follow from the edit, such
    as multi-hop and reversed questions; if the rewrite belongs to a `case`, they follow only from all of that
    case's rewrites together. An `insertion` has no old answer, so its `fact` already has the new one.
    """

    fact: Fact
    new_answer: str
    _: KW_ONLY
    neighbors: tuple[Fact, ...]
    new_aliases: tuple[str, ...]
    portability: tuple[Fact, ...]
    case: str | None
    insertion: bool

    def __init__(
        self,
        fact: Fact,
        new_answer: str,
        *,
        neighbors: Sequence[Fact | str] | Fact | None = (),
        new_aliases: Sequence[str] | None = (),
        portability: Sequence[Fact] | Fact | None = (),
        case: str | None = None,
        insertion: bool = False,
    ) -> None:
        if not isinstance(fact, Fact):
            raise ValueError(f"A rewrite starts from a Fact(prompt, answer), not from {fact!r:.80}.")
        if not isinstance(new_answer, str) or not new_answer.strip():
            raise ValueError(f"The new answer to {fact.prompts[0]!r} must be some text, not {new_answer!r}.")
        new = replace(fact.with_answer(new_answer), aliases=_listed(new_aliases))
        if (new.answer == fact.answer) != insertion:
            problem = "must be the fact's in an insertion" if insertion else "is the old one"
            raise ValueError(f"The new answer to {fact.prompts[0]!r} {problem}, {fact.answer!r}.")
        if insertion:
            new = fact = replace(fact, aliases=[*fact.aliases, *new.aliases])
        else:  # No text may count for both answers.
            new = replace(new, aliases=[alias for alias in new.aliases if alias != fact.answer])
            if both := {new.answer, *new.aliases} & set(fact.aliases):
                fact = replace(fact, aliases=[alias for alias in fact.aliases if alias not in both])
        kept, following = _listed(neighbors), _listed(portability)
        for test in following + (kept if insertion else []):
            if not isinstance(test, Fact):
                raise ValueError(f"{test!r:.80} has no answer to take. Give it as Fact(prompt, answer).")
        shared: dict[str, Any] = {
            "aliases": fact.aliases,
            "relation": fact.relation,
            "language": fact.language,
        }
        kept = [test if isinstance(test, Fact) else Fact(test, fact.answer, **shared) for test in kept]
        vars(self).update(
            fact=fact,
            new_answer=new.answer,
            neighbors=tuple(dict.fromkeys(kept)),
            new_aliases=new.aliases,
            portability=tuple(dict.fromkeys(following)),
            case=case,
            insertion=insertion,
        )

    @property
    def new_fact(self) -> Fact:
        """The fact as it should read after the edit."""
        return replace(self.fact.with_answer(self.new_answer), aliases=self.new_aliases)

    def as_record(self) -> dict[str, Any]:
        """The rewrite as plain JSON values, as an edit file holds it."""
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Rewrite":
        facts: dict[str, Any] = {
            name: list(map(_fact_from, record[name])) for name in ("neighbors", "portability")
        }
        facts["fact"] = _fact_from(record["fact"])
        return cls(**record | facts)


def _fact_from(record: dict[str, Any]) -> Fact:
    fields: dict[str, Any] = record | {"id": ""}
    if origin := record["origin"]:
        fields["origin"] = replace(Origin(**origin), answers=tuple(origin["answers"]))
    derived = Fact(**fields)
    return derived if derived.id == record["id"] else replace(derived, id=record["id"])


def _listed(given: object) -> list[Any]:
    return [] if given is None else as_list(given)
