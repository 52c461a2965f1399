"""What a model writes, without and with an intervention."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from ffnmem.engine.decoding import continuations
from ffnmem.engine.results import prediction
from ffnmem.facts.fact import Fact
from ffnmem.facts.phrases import first_sentence, is_content
from ffnmem.facts.replies import first_answer
from ffnmem.facts.wording import ANSWER_MARK, is_chinese, is_question, whole_words
from ffnmem.interventions.base import Changes, Intervention, applied, as_interventions, prepared
from ffnmem.interventions.measuring import answers
from ffnmem.interventions.saying import mask_by_mask
from ffnmem.model.chat import read, reply_tokens, template_for
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt, encode, first_prompt, whole_text
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.validation import as_list, check_count

_MOST_MASKS = 4
# Enough for a whole name, also where each Chinese character takes three tokens.
NAME_TOKENS = 24
_MASKS = re.compile(rf"(?:{ANSWER_MARK.pattern})(?: ?(?:{ANSWER_MARK.pattern}))+")


@splits()
@isolated
def generate(
    model: Model,
    prompts: str | Fact | Iterable[str | Fact],
    change: Changes | None = None,
    *,
    max_tokens: int = 40,
) -> pd.DataFrame:
    """The greedy text that follows each prompt, `before` and `after` the change. Prompts are texts or facts.

    Interventions with `at="all"` or `at="answer"` also act on the newly generated tokens.

    A masked model fills its masks one at a time. A fact gets as many masks as its answer has tokens, and a
    text with several `[MASK]` marks in a row gets that many. A text with one mark or none gets the number of
    masks, up to four, that the model fills with most confidence.

    For a question, the model generates its whole reply. The exception is a change that acts only at some
    positions, such as the subject's, which may lie inside the reply. A fact's reply is then kept as it was up
    to the answer, and only the rest is generated.
    """
    check_count("max_tokens", max_tokens)
    interventions = as_interventions(() if change is None else change)
    if not (given := as_list(prompts)):
        raise ValueError("No prompts were given.")
    texts = {one: _from_text(model, one) for one in given if isinstance(one, str)}
    places: list[Any] = [getattr(one, name, "all") for one in interventions for name in ("at", "sources")]
    for place in places:
        if lacking := [text for text, own in texts.items() if place != "answer" and not own.positions(place)]:
            raise ValueError(f"The text {lacking[0]!r:.80} has no {place!r}. Only a Fact has a subject.")
    rows: list[dict[str, str]] = []
    inputs: list[Passage] = []
    for one in given:
        own = [] if isinstance(one, str) else encode(model, one)
        rows += [{"fact": str(p.fact.id), "prompt": p.text} for p in own] or [{"prompt": one}]
        inputs += own or [texts[one]]
    inputs = prepared(model, inputs, [*model.in_force, *interventions])

    kept = not all(map(_everywhere, (*model.in_force, *interventions)))
    starts = [reply_opening(model, one, kept=kept) for one in inputs]

    def texts_written() -> list[str]:
        found = written(model, [passage for passage, _ in starts], max_tokens)
        return [start + text for (_, start), text in zip(starts, found, strict=True)]

    before = texts_written()
    with applied(model, interventions):
        return pd.DataFrame(rows).assign(before=before, after=texts_written() if interventions else before)


class Refusal(str):
    """What `says` returns when the model declines to answer: its words, after "(refuses) "."""


@isolated
def says(model: Model, fact: Fact) -> str:
    """The answer that the model generates for the fact's first usable wording, under what is in force.

    It is a whole name, or a `Refusal`. Where nothing looks like an answer, it is the first sentence that the
    model writes. A masked model fills, one at a time, as many masks as the answer has tokens.
    """
    prompt = first_prompt(model, fact)
    if model.masked:
        return prediction(model, answers(model, [prompt])[0])
    if prompt.reply_start is None:
        text = written(model, [prompt], NAME_TOKENS + len(prompt.targets))[0]
        own = [
            span
            for name in (fact.answer, *fact.aliases)
            for span in whole_words(text, rf"^ ?{re.escape(name)}")
        ]
        if span := max(own, default=None) or first_answer(prompt.text, text):
            return text[: span[1]].strip()
    else:
        opening, start = reply_opening(model, prompt, kept=not all(map(_everywhere, model.in_force)))
        text = start + written(model, [opening], reply_tokens(model))[0]
        reply = read(model, replace(fact, origin=None), prompt.text, text, len(start))
        if reply.said:
            return reply.said
        if reply.kind == "refusal":
            return Refusal(f"(refuses) {first_sentence(text)}")
    return first_sentence(text)


def _everywhere(intervention: Intervention) -> bool:
    return all(getattr(intervention, name, "all") == "all" for name in ("at", "sources"))


def reply_opening(model: Model, prompt: Passage, *, kept: bool) -> tuple[Passage, str]:
    """The input after which the model writes, and the start of the reply that this input holds."""
    if not isinstance(prompt, Prompt) or prompt.reply_start is None or model.masked:
        return prompt, ""
    if kept or prompt.fact.reply is not None:
        return prompt, prompt.sentence[prompt.reply_start :].rstrip("\0")
    return replace(prompt, answer=prompt.covering([(0, prompt.reply_start)])[-1:]), ""


def written(model: Model, prompts: Sequence[Passage], length: int) -> list[str]:
    """The text that the model writes in the place of each prompt's answer, or after a prompt with none."""
    vocabulary, found = model.vocabulary, zip(prompts, continuations(model, prompts, length), strict=True)
    if model.masked:
        return [vocabulary.text(ids).strip() for _, ids in found]
    return [vocabulary.continuation(p.ids[p.answer[0] if p.answer else -1], ids) for p, ids in found]


def _from_text(model: Model, text: str) -> Passage:
    if not model.masked:
        return _question(model, text) if is_question(text) else whole_text(model, text)
    marks = _MASKS.search(text)
    asked = first_prompt(model, Fact(_MASKS.sub("[Y]", text, count=1), "的" if is_chinese(text) else "a"))
    return _with_masks(asked, len(ANSWER_MARK.findall(marks[0]))) if marks else surest_masks(model, asked)


def _question(model: Model, text: str) -> Passage:
    template = template_for(model, text)
    whole = whole_text(model, template.head + text.strip() + template.tail)
    if model.vocabulary.template is None:
        return whole
    own = slice(whole.body.start, None)  # A chat template brings its own special tokens.
    return replace(whole, ids=whole.ids[own], tokens=whole.tokens[own], body=range(len(whole.body)))


def surest_masks(model: Model, asked: Prompt) -> Prompt:
    """The prompt with the number of masks that the model fills with content words, and most surely."""
    return mask_fillings(model, asked)[0].prompt


class Filling(NamedTuple):
    """`sureness` is the geometric mean of the probabilities of the tokens of `text`."""

    is_answer: bool
    sureness: float
    text: str
    prompt: Prompt


def mask_fillings(model: Model, asked: Prompt) -> list[Filling]:
    """What the model writes in one mask, two and so on. Those that look like an answer come first."""
    prompts = [
        p for n in range(_MOST_MASKS) if len(p := _with_masks(asked, n + 1)) <= model.vocabulary.context
    ]
    found = zip(prompts, continuations(model, prompts, _MOST_MASKS), strict=True)
    filled = [replace(prompt, targets=tuple(ids)) for prompt, ids in found]
    steps = iter(mask_by_mask(model, [(p, n) for p in filled for n in range(len(p.targets))]))
    fillings = []
    for prompt in filled:
        text = model.vocabulary.text(prompt.targets).strip()
        words = (
            bool(re.fullmatch(r"(?!的)\w[\w ]*(?<!的)", text))
            and is_content(text)
            and not _echoes(asked, text)
        )
        fillings.append(Filling(words, math.exp(fmean(next(steps)[1] for _ in prompt.targets)), text, prompt))
    return sorted(fillings, key=lambda filling: filling[:2], reverse=True)


def _echoes(asked: Prompt, text: str) -> bool:
    """Whether a filling repeats the prompt, its subject, or itself."""
    parts = list(text) if is_chinese(text) else text.split()
    return text in asked.text or (asked.fact.subject or "\0") in text or len(set(parts)) < len(parts)


def _with_masks(asked: Prompt, count: int) -> Prompt:
    first, stop, more = asked.answer[0], asked.answer[-1] + 1, count - len(asked.answer)

    def resized(items: tuple, offset: int = 0) -> tuple:
        return items[: first - offset] + (items[first - offset],) * count + items[stop - offset :]

    return replace(
        asked,
        ids=resized(asked.ids),
        tokens=resized(asked.tokens),
        spans=resized(asked.spans, asked.body.start),
        body=range(asked.body.start, asked.body.stop + more),
        subject=tuple(position + more * (position > first) for position in asked.subject),
        answer=tuple(range(first, first + count)),
        targets=asked.targets[:1] * count,
    )
