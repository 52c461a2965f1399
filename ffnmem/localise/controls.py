"""A fact's controls: other facts that share its relation, its answer or its subject, and unrelated ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from ffnmem.engine.batches import run
from ffnmem.engine.variants import Outcome, Variant
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.facts.load import load_facts
from ffnmem.facts.wording import fill_subject, language_of, mark_subject, mentions
from ffnmem.localise.gates import CleanGates
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt, encode_fact
from ffnmem.model.screening import Screen
from ffnmem.splitting import Arguments, seed_for

# The most prompts of each kind that one fact is tested on.
QUOTAS = {"same_relation": 24, "same_answer": 18, "same_subject": 27, "unrelated": 9}
# Controls that the model barely answers have nothing to lose, so they are left out.
LEAST_PROB = 0.02

_ENGLISH = re.compile(r"\b(?:the|of|is|are|by|and|to|from|with|which|who|what|has|had|born)\b", re.IGNORECASE)

Controls = dict[str, list[Prompt]]

_pools: ContextVar[dict[Any, "Pool"]] = ContextVar("pools")


def script_of(fact: Fact) -> str:
    return language_of(fact.prompts[0])


def control_facts(facts: Sequence[Fact], controls: Facts | None) -> list[Fact]:
    """The controls given, or else the facts themselves and the bundled ones in their scripts."""
    if controls is not None:
        return list(dict.fromkeys(as_facts(controls)))
    own = {fact.id: fact for fact in facts}
    return [*own.values(), *(fact for fact in bundled_like(facts) if fact.id not in own)]


def bundled_like(facts: Iterable[Fact]) -> list[Fact]:
    """The bundled facts in these facts' scripts."""
    scripts = sorted(set(map(script_of, facts)))
    return [fact for script in scripts for fact in load_facts("bundled", language=script)]


def settle_controls(model: Model, arguments: Arguments) -> dict[str, Any]:
    """Fix the default controls before `Run` cuts the facts into chunks."""
    facts = list(dict.fromkeys(as_facts(arguments["facts"])))
    return {"facts": facts, "controls": control_facts(facts, arguments["controls"])}


@contextmanager
def sharing_controls() -> Iterator[None]:
    """The verbs called in this block measure each control once. The model must not change meanwhile."""
    token = _pools.set({})
    try:
        yield
    finally:
        _pools.reset(token)


def pool_of(model: Model, facts: Sequence[Fact], controls: Facts | None, seed: int) -> "Pool":
    """The pool of the facts' controls. Inside `sharing_controls`, calls with the same controls share it."""
    key, pools = (model, tuple(control_facts(facts, controls)), seed), _pools.get({})
    if key not in pools:
        pools.clear()
        pools[key] = Pool(*key)
    return pools[key]


class Pool:
    """The facts from which controls are drawn, with caches of their prompts and of the model's outcomes.

    The seed alone decides their order, so that similar facts get the same controls and share the cached work.
    """

    def __init__(self, model: Model, facts: Sequence[Fact], seed: int) -> None:
        self.model, self.seed = model, seed
        self._facts = sorted(facts, key=lambda fact: seed_for(seed, fact.id))
        self.screen, self.clean = Screen(model), CleanGates(model)
        self._prompts: dict[Fact, list[Prompt]] = {}
        self._spellings: dict[str, tuple[int, ...]] = {}
        self._outcomes: dict[Passage, Outcome] = {}

    def controls(self, fact: Fact) -> Controls:
        """The prompts of each kind that the model can answer, with those that it gets right first.

        Each control gives one wording. Where a kind has few facts, they give several.
        """
        candidates, found = {}, {}
        for kind, related in self.related(fact).items():
            most = 3 * QUOTAS[kind] // 2
            wordings = list(islice(filter(None, map(self.wordings, related)), most))
            each = most // max(len(wordings), 1)
            candidates[kind] = [own[turn] for turn in range(each) for own in wordings if turn < len(own)]
        self.outcomes([prompt for turns in candidates.values() for prompt in turns])
        for kind, turns in candidates.items():
            outcomes = dict(zip(turns, self.outcomes(turns), strict=True))
            answered = [prompt for prompt in turns if outcomes[prompt].prob >= LEAST_PROB]
            if kind == "same_subject":  # These are judged one by one, and one wording gives no interval.
                known = {prompt.fact.id for prompt in answered}
                answered = [prompt for prompt in turns if prompt.fact.id in known]
            found[kind] = sorted(answered, key=lambda prompt: outcomes[prompt].rank > 1)[: QUOTAS[kind]]
        return {kind: prompts for kind, prompts in found.items() if prompts}

    def outcomes(self, prompts: Sequence[Passage]) -> list[Outcome]:
        """What the unchanged model answers, computed once for each prompt."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._outcomes]
        self._outcomes.update(zip(new, run(self.model, list(map(Variant, new)), ranks=True), strict=True))
        return [self._outcomes[prompt] for prompt in prompts]

    def wordings(self, fact: Fact) -> list[Prompt]:
        """A control's usable wordings, in an order that the seed decides."""
        if fact not in self._prompts:
            self._prompts[fact] = []
            with suppress(ValueError):
                plain = encode_fact(self.model, fact.with_answer(fact.answer))
                self._prompts[fact] = sorted(plain, key=lambda p: seed_for(self.seed, fact.id, p.wording))
        return self._prompts[fact]

    def answer_tokens(self, fact: Fact) -> tuple[int, ...]:
        """The tokens of a control's answer, which are none if the model can't spell it."""
        if fact.answer not in self._spellings:
            self._spellings[fact.answer] = next((prompt.targets for prompt in self.wordings(fact)), ())
        return self._spellings[fact.answer]

    def relation(self, fact: Fact) -> str:
        """The fact's relation, or else that of a control with the same wording, or else its first wording."""
        named = (self._relations[text] for text in _forms(fact) if text in self._relations)
        return fact.relation or next(named, _forms(fact)[0])

    def true_answers(self, fact: Fact) -> set[str]:
        """All that is right for the fact's subject and relation, such as a second official language."""
        about = self._index["subject", script_of(fact), fact.subject] if fact.subject else []
        same = (other for other in about if self.relation(other) == self.relation(fact))
        return {answer for own in (fact, *same) for answer in (own.answer, *own.aliases)}

    def like_subjects(self, fact: Fact) -> list[str]:
        """Subjects of the same kind: those of any relation in which a control has this fact's subject.

        If the controls have the subject only as an answer, such as a country's capital, the subjects of its
        kind are the other answers of that relation.
        """
        script = script_of(fact)
        role = "subject" if self._index["subject", script, fact.subject] else "answer"
        relations = dict.fromkeys(map(self.relation, self._index[role, script, fact.subject]))
        others = (
            getattr(other, role) for name in relations for other in self._index["relation", script, name]
        )
        return [name for name in dict.fromkeys(others) if name and fact.subject and name != fact.subject]

    def related(self, fact: Fact) -> dict[str, Iterator[Fact]]:
        """Each kind's facts. A fact is of one kind at most, and one that may restate this fact is of none."""
        script, relation, subject = script_of(fact), self.relation(fact), self._subject(fact)
        own, forms, true, language = (
            set(fact.prompts),
            set(_forms(fact)),
            self.true_answers(fact),
            _language(fact),
        )
        # The user's name for a relation may differ from the controls', though their wordings are the same.
        alike = self._named_by_wording[_forms(fact)[0]] - {relation}
        about = self._index["subject", script, subject] if subject else []
        linked = {subject, *true, *(other.answer for other in about)} - {None}

        def kind_of(other: Fact) -> str | None:
            inverse = (other.subject, other.answer) == (fact.answer, subject)
            foreign = language and _language(other) not in (None, language)
            if inverse or foreign or own.intersection(other.prompts):
                return None
            same_relation, same_answer = self.relation(other) in (relation, *alike), other.answer in true
            if other.subject is not None and other.subject == subject:
                return None if same_relation or same_answer else "same_subject"
            if same_answer:  # In a language that nobody has named, it could be this fact's translation.
                same_language = (language and language == _language(other)) or forms.intersection(
                    _forms(other)
                )
                return "same_answer" if same_language and other.answer == fact.answer else None
            if same_relation:
                return "same_relation"
            return "unrelated" if linked.isdisjoint((other.subject, other.answer)) else None

        def among(kind: str, name: str, *keys: str | None) -> Iterator[Fact]:
            others = (other for key in keys for other in self._index[name, script, key])
            return _distinct(other for other in others if kind_of(other) == kind)

        return {
            "same_relation": among("same_relation", "relation", relation, *sorted(alike)),
            "same_answer": among("same_answer", "answer", fact.answer),
            "same_subject": among("same_subject", "subject", subject),
            "unrelated": among("unrelated", "any", None),
        }

    @cached_property
    def _relations(self) -> dict[str, str]:
        ordered = sorted(self._facts, key=lambda fact: fact.id)
        return {text: f.relation for f in ordered if f.relation for text in (*_forms(f), *f.prompts)}

    @cached_property
    def _named_by_wording(self) -> dict[str, set[str]]:
        named = defaultdict(set)
        for fact in self._facts:
            named[_forms(fact)[0]].add(self.relation(fact))
        return named

    @cached_property
    def _index(self) -> dict[tuple[str, str, str | None], list[Fact]]:
        index = defaultdict(list)
        for fact in self._facts:
            keys = {
                "relation": self.relation(fact),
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
        names = {other.subject for other in self._facts if other.subject}
        return max(sorted(name for name in names if mentions(fact.prompt, name)), key=len, default=None)


def _distinct(facts: Iterable[Fact]) -> Iterator[Fact]:
    """A fact that the user and the package both hold counts once."""
    seen = set()
    for fact in facts:
        if (key := (fact.subject or fact.prompt, fact.answer)) not in seen:
            seen.add(key)
            yield fact


def _language(fact: Fact) -> str | None:
    """The fact's language tag without its region, or else Chinese or English where the wording shows it."""
    if fact.language:
        return re.split("[-_]", fact.language.lower())[0]
    return "zh" if script_of(fact) == "zh" else "en" if _ENGLISH.search(fact.prompt) else None


@lru_cache(2**16)
def _forms(fact: Fact) -> list[str]:
    """The fact's wordings with the subject marked."""
    wordings = (fact.prompt, *fact.paraphrases)
    if not fact.subject:
        return list(wordings)
    return [fill_subject(mark_subject(text, fact.subject), "[X]") for text in wordings]
