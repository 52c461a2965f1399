"""A rewrite: a fact and the answer that an edit should give it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ffnmem.facts.fact import Fact


@dataclass(frozen=True, init=False)
class Rewrite:
    """A fact, its new answer, and the neighbouring facts that must keep their answers.

    A neighbour given as a plain prompt takes the fact's old answer, as in CounterFact.
    """

    fact: Fact
    new_answer: str
    _: KW_ONLY
    neighbors: tuple[Fact, ...]

    def __init__(
        self, fact: Fact, new_answer: str, *, neighbors: Sequence[Fact | str] | Fact | None = ()
    ) -> None:
        if not isinstance(fact, Fact):
            raise ValueError(f"A rewrite starts from a Fact(prompt, answer), not from {fact!r:.80}.")
        if not isinstance(new_answer, str) or not new_answer.strip():
            raise ValueError(f"The new answer to {fact.prompts[0]!r} must be some text, not {new_answer!r}.")
        if new_answer.strip() == fact.answer:
            raise ValueError(f"The new answer to {fact.prompts[0]!r} is the old one, {fact.answer!r}.")
        given = [neighbors] if isinstance(neighbors, Fact | str) else () if neighbors is None else neighbors
        facts = (
            neighbor
            if isinstance(neighbor, Fact)
            else Fact(neighbor, fact.answer, relation=fact.relation, language=fact.language)
            for neighbor in given
        )
        object.__setattr__(self, "fact", fact)
        object.__setattr__(self, "new_answer", new_answer.strip())
        object.__setattr__(self, "neighbors", tuple(dict.fromkeys(facts)))

    @property
    def new_fact(self) -> Fact:
        """The fact as it should read after the edit."""
        return self.fact.with_answer(self.new_answer)
