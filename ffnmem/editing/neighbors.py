"""Neighbours and wordings from the controls: one half for an edit to preserve, and the other to judge it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice

from ffnmem.facts.fact import Fact, Facts
from ffnmem.facts.rewrite import Rewrite
from ffnmem.localise.controls import Pool, bundled_like, control_facts
from ffnmem.localise.peers import peers
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import encode_fact, first_prompt
from ffnmem.splitting import seed_for

MOST_PRESERVED, MOST_JUDGED = 24, 10


class Neighbors:
    """One half of the control facts: the half that an edit preserves, or the `held_out` half that tests it.

    A hash of a control's subject decides its half, so the subjects that an edit preserves are never
    used to evaluate it. A subject of one of the `rewrites` is never used as a neighbour.
    """

    def __init__(
        self, model: Model, rewrites: Sequence[Rewrite], controls: Facts | None, *, held_out: bool
    ) -> None:
        self.model, self._held_out = model, held_out
        self.edited = {rewrite.fact.subject for rewrite in rewrites} - {None}
        controls = bundled_like(rewrite.fact for rewrite in rewrites) if controls is None else controls
        self.facts = [
            fact
            for fact in control_facts([], controls)
            if fact.subject in self.edited or is_held_out(fact.subject or fact.prompt) == held_out
        ]

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.model, self.facts, seed=0)

    def subjects(self, fact: Fact) -> list[str]:
        """The other subjects of the fact's relation, and then those of the subject's kind."""
        related = (other.subject for other in self.pool.related(fact)["same_relation"])
        names = dict.fromkeys([*islice(related, 4 * MOST_PRESERVED), *self.pool.like_subjects(fact)])
        return [name for name in names if name and name not in self.edited][:MOST_PRESERVED]

    def wordings(self, fact: Fact) -> list[str]:
        """Every other one of the controls' wordings of the fact's relation, with `[X]` for the subject."""
        with suppress(ValueError, StopIteration):
            like = next(self.pool.related(fact)["same_relation"]).with_subject(str(fact.subject))
            texts = list(zip((like.prompt, *like.paraphrases), like.prompts, strict=True))
            usable = {prompt.wording for prompt in encode_fact(self.model, like)}
            chosen = [n for n in range(self._held_out, len(texts), 2) if n in usable]
            return [texts[n][0] for n in chosen if fact.subject and texts[n][1] not in fact.prompts]
        return []

    def completed(self, rewrite: Rewrite) -> Rewrite:
        """The rewrite with paraphrases and neighbours from the controls, where it has none of its own."""
        fact, wordings = rewrite.fact, self.wordings(rewrite.fact)
        if wordings and not fact.paraphrases:
            fact = replace(fact, paraphrases=wordings, id=str(fact.id))
        return replace(
            rewrite, fact=fact, neighbors=rewrite.neighbors or (*self._facts(rewrite.fact, wordings),)
        )

    def _facts(self, fact: Fact, wordings: list[str]) -> list[Fact]:
        """The fact's wording and another, asked of its peers. Failing peers, any other controls."""
        prompt, found = first_prompt(self.model, fact), []
        others = [peer for peer in peers(self.pool, prompt) if peer.subject not in self.edited]
        for peer, wording in zip(others[:MOST_JUDGED], cycle([[w] for w in wordings] or [[]]), strict=False):
            asked = prompt.alone.with_answer(peer.answer).with_subject(peer.subject)
            found.append(replace(asked, paraphrases=wording))
        related = self.pool.related(fact)
        for kind in ("same_answer", "unrelated"):
            if not found:
                found = list(islice(self._alone(related[kind]), MOST_JUDGED))
        return found

    def _alone(self, facts: Iterable[Fact]) -> Iterable[Fact]:
        others = (fact for fact in facts if fact.subject not in self.edited)
        return (prompt.alone for fact in others for prompt in self.pool.wordings(fact)[:1])


def is_held_out(subject: str) -> bool:
    return seed_for(0, subject) % 2 == 1
