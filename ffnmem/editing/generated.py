"""Judge a prompt by what the model writes after it, with no help from the wanted answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ffnmem.engine.variants import Outcome
from ffnmem.facts.replies import new_phrases, subject_mentions
from ffnmem.facts.wording import whole_words
from ffnmem.interventions.generation import reply_opening, written
from ffnmem.model.chat import read, reply_tokens
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


@dataclass(frozen=True)
class Said:
    """What the model writes, and whether that gives the `wanted` answer or the `rival` one."""

    text: str
    wanted: bool
    rival: bool


def judge(model: Model, pairs: Sequence[tuple[Prompt, Prompt]], outcomes: Sequence[Outcome]) -> list[Said]:
    """Greedy generation for pairs of a wanted and a rival prompt, given the wanted prompts' ranked outcomes.

    A statement must go on with the answer or an alias as whole words, in any case. The reply to a question is
    written whole, and must give the answer about the subject that was asked about.
    """
    texts = _texts(model, pairs, outcomes)
    return [
        Said(texts[wanted], _gives(model, wanted, texts[wanted]), _gives(model, rival, texts[rival]))
        for wanted, rival in pairs
    ]


def _texts(
    model: Model, pairs: Sequence[tuple[Prompt, Prompt]], outcomes: Sequence[Outcome]
) -> dict[Prompt, str]:
    if model.masked:  # Each answer needs its own number of masks.
        sides = {(p.ids, p.answer): p for pair in pairs for prompt in pair for p in prompt.sides}
        fills = dict(zip(sides, written(model, list(sides.values()), 1), strict=True))
        options = {p: [fills[side.ids, side.answer] for side in p.sides] for pair in pairs for p in pair}
        return {p: next((t for t in own if _gives(model, p, t)), own[0]) for p, own in options.items()}
    texts, by_length = {}, {}  # type: ignore[var-annotated]
    for (wanted, rival), outcome in zip(pairs, outcomes, strict=True):
        start = model.vocabulary.continuation(wanted.ids[wanted.answer[0]], outcome.prediction[:1])
        answers = {side: side.fact.answer.casefold() for side in (*wanted.sides, *rival.sides)}
        begun = start.strip().rstrip("\ufffd").casefold()
        if wanted.reply_start is not None:
            by_length.setdefault(reply_tokens(model), []).append(wanted)
        # The first token is known already. The model writes on only if an answer could start so.
        elif lengths := [len(side.targets) for side, answer in answers.items() if answer.startswith(begun)]:
            by_length.setdefault(max(lengths) + 1, []).append(wanted)
        texts[wanted] = start
    for length, prompts in by_length.items():
        prompts.sort(key=len)
        openings = [reply_opening(model, prompt, kept=False) for prompt in prompts]
        found = written(model, [opening for opening, _ in openings], length)
        texts.update((p, start + text) for p, (_, start), text in zip(prompts, openings, found, strict=True))
    return texts | {rival: texts[wanted] for wanted, rival in pairs}


def _gives(model: Model, prompt: Prompt, text: str) -> bool:
    fact = prompt.fact
    if model.masked or prompt.reply_start is None:
        names = "|".join(map(re.escape, sorted((fact.answer, *fact.aliases), key=len, reverse=True)))
        return bool(whole_words(text.strip(), f"(?i)^(?:{names})"))
    reply = read(model, replace(fact, origin=None, against=None), prompt.text, text)
    # "The capital of Germany is Berlin" doesn't say that Spain's is.
    renamed = not subject_mentions(text, fact.subject) and any(
        new_phrases(reply.text, (0, reply.place), prompt.text, "name")
    )
    return reply.kind == "right" and not (fact.subject and renamed)
