"""The control prompts of a fact: what its neurons should spare."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

from ffnmem.engine.batches import run
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.facts.load import load_facts
from ffnmem.facts.wording import fill_subject, language_of, mark_subject, mentions
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode_fact
from ffnmem.splitting import Arguments, seed_for

QUOTAS = {"same_relation": 8, "same_answer": 6, "same_subject": 3, "unrelated": 3}
JUDGING, CHOOSING, BOTH = slice(0, None, 2), slice(1, None, 2), slice(None)

_BARE = {
    "en": ["We spent the evening talking about", "The first word was", "She asked me about", "Next comes"],
    "zh": ["我们整晚都在谈论", "纸上写的第一个词是", "她向我问起了", "接下来是"],
}

Controls = dict[str, list[Prompt]]


def script_of(fact: Fact) -> str:
    return language_of(fact.prompts[0])


def control_facts(facts: Sequence[Fact], controls: Facts | None) -> list[Fact]:
    """The controls given, or else the facts themselves, or the bundled ones in a lone fact's language."""
    if controls is None and len(set(facts)) == 1:
        return load_facts("bundled", language=script_of(facts[0]))
    return list(dict.fromkeys(as_facts(facts if controls is None else controls)))


def settle_controls(model: Model, arguments: Arguments) -> dict[str, Any]:
    """Fix the default controls before `Run` cuts the facts into chunks."""
    facts = list(dict.fromkeys(as_facts(arguments["facts"])))
    return {"facts": facts, "controls": control_facts(facts, arguments["controls"])}


class Relations:
    """A fact without a relation has that of a control with its wording, or else its wording is one."""

    def __init__(self, controls: Sequence[Fact]) -> None:
        self._controls = controls

    def of(self, fact: Fact) -> str:
        if fact.relation:
            return fact.relation
        forms = _forms(fact)
        return next((self._named[text] for text in forms if text in self._named), forms[0])

    @cached_property
    def _named(self) -> dict[str, str]:
        return {text: fact.relation for fact in self._controls if fact.relation for text in _forms(fact)}


class Pool:
    """Control facts, in an order that the seed alone decides, so that like facts share their controls."""

    def __init__(self, model: Model, facts: Sequence[Fact], seed: int) -> None:
        self.model, self.seed = model, seed
        self._facts = sorted(facts, key=lambda fact: seed_for(seed, fact.id))
        self._relation = Relations(self._facts).of
        self._prompts: dict[Fact, list[Prompt]] = {}
        self._correct: dict[Prompt, bool] = {}

    def controls(self, fact: Fact, wordings: Sequence[Prompt], half: slice = BOTH) -> Controls:
        """The fact's controls by kind, with those that the model gets right first.

        Where the pool has no fact with the same relation or the same answer, made-up prompts stand in.
        The halves `JUDGING` and `CHOOSING` share no fact.
        """
        candidates = {
            kind: list(islice(self._usable(related), 4 * QUOTAS[kind]))[half][: 2 * QUOTAS[kind]]
            for kind, related in self._related(fact).items()
        }
        new = [p for prompts in candidates.values() for p in prompts if p not in self._correct]
        outcomes = run(self.model, [Variant(prompt) for prompt in new], ranks=True)
        self._correct.update((p, outcome.rank == 1) for p, outcome in zip(new, outcomes, strict=True))
        found = {
            kind: sorted(prompts, key=lambda prompt: not self._correct[prompt])[: QUOTAS[kind]]
            for kind, prompts in candidates.items()
        }
        if not found["same_relation"]:
            found["other_subject"] = self._other_subjects(fact, wordings, half)
        if not found["same_answer"]:
            bare = (Fact(line, fact.answer) for line in _BARE[script_of(fact)][half])
            found["bare_answer"] = list(self._usable(bare))
        return {kind: prompts for kind, prompts in found.items() if prompts}

    def same_subject(self, fact: Fact) -> list[Prompt]:
        return list(islice(self._usable(self._related(fact)["same_subject"]), QUOTAS["same_subject"]))

    def wrong_answer(self, fact: Fact) -> str | None:
        """Another answer of the relation, or failing that of any other fact."""
        related = self._related(fact)
        about = self._index["subject", script_of(fact), fact.subject] if fact.subject else []
        true = {other.answer for other in about if self._relation(other) == self._relation(fact)}
        others = self._usable(chain(related["same_relation"], related["unrelated"]))
        return next((prompt.fact.answer for prompt in others if prompt.fact.answer not in true), None)

    @cached_property
    def _index(self) -> dict[tuple[str, str, str | None], list[Fact]]:
        index = defaultdict(list)
        for fact in self._facts:
            keys = {
                "relation": self._relation(fact),
                "answer": fact.answer,
                "subject": fact.subject,
                "any": None,
            }
            for name, key in keys.items():
                index[name, script_of(fact), key].append(fact)
        return index

    def _subject(self, fact: Fact) -> str | None:
        """A fact without a subject has the longest of the controls' subjects that its prompt names."""
        if fact.subject:
            return fact.subject
        named = (name for name in self._subjects if mentions(fact.prompt, name))
        return max(named, key=len, default=None)

    @cached_property
    def _subjects(self) -> list[str]:
        return list(dict.fromkeys(fact.subject for fact in self._facts if fact.subject))

    def _related(self, fact: Fact) -> dict[str, Iterator[Fact]]:
        """Each kind's facts. A fact is of one kind at most, and one that restates this fact is of none."""
        script, relation, own = script_of(fact), self._relation(fact), set(fact.prompts)
        subject = self._subject(fact)

        def kind_of(other: Fact) -> str | None:
            inverse = (other.subject, other.answer) == (fact.answer, subject)
            if inverse or own.intersection(other.prompts):
                return None
            same_relation, same_answer = self._relation(other) == relation, other.answer == fact.answer
            if other.subject is not None and other.subject == subject:
                return None if same_relation or same_answer else "same_subject"
            return "same_answer" if same_answer else "same_relation" if same_relation else "unrelated"

        def among(kind: str, name: str, key: str | None) -> Iterator[Fact]:
            return (other for other in self._index[name, script, key] if kind_of(other) == kind)

        return {
            "same_relation": among("same_relation", "relation", relation),
            "same_answer": among("same_answer", "answer", fact.answer),
            "same_subject": among("same_subject", "subject", subject),
            "unrelated": among("unrelated", "any", None),
        }

    def _usable(self, facts: Iterable[Fact]) -> Iterator[Prompt]:
        """One wording of each fact that the model can take."""
        for fact in facts:
            if fact not in self._prompts:
                self._prompts[fact] = []
                with suppress(ValueError):
                    self._prompts[fact] = encode_fact(self.model, fact)
            if prompts := self._prompts[fact]:
                yield prompts[seed_for(self.seed, fact.id, "wording") % len(prompts)]

    def _other_subjects(self, fact: Fact, wordings: Sequence[Prompt], half: slice) -> list[Prompt]:
        """The fact's wordings asked of other subjects, with what the model says there as their answers."""
        wordings = [prompt for prompt in wordings if prompt.subject]
        if not wordings:
            return []
        script = script_of(fact)
        others = chain(self._index["any", script, None], load_facts("bundled", language=script))
        names = dict.fromkeys(o.subject for o in others if o.subject not in (None, fact.subject, fact.answer))
        swapped = []
        for number, subject in enumerate(list(names)[half][: QUOTAS["same_relation"]]):
            with suppress(ValueError):
                swapped += encode_fact(
                    self.model, wordings[number % len(wordings)].alone.with_subject(str(subject))
                )
        if not self.model.masked:  # later tokens would follow the fact's answer, not the model's own
            swapped = [replace(p, answer=p.answer[:1], targets=p.targets[:1]) for p in swapped]
        outcomes = run(self.model, [Variant(prompt) for prompt in swapped], ranks=True)
        return [
            replace(
                p,
                targets=o.prediction,
                fact=p.fact.with_answer(self.model.vocabulary.text(o.prediction).strip() or "␣"),
            )
            for p, o in zip(swapped, outcomes, strict=True)
        ]


def _forms(fact: Fact) -> list[str]:
    """The fact's wordings with the subject marked, and as they are."""
    wordings = (fact.prompt, *fact.paraphrases)
    marked = (
        [fill_subject(mark_subject(text, fact.subject), "[X]") for text in wordings] if fact.subject else []
    )
    return [*marked, *fact.prompts]
