"""What a model writes, without and with an intervention."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from ffnmem.engine.batches import run
from ffnmem.engine.decoding import continuations
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Fact
from ffnmem.facts.wording import ANSWER_MARK, is_chinese
from ffnmem.interventions.base import Changes, applied, as_interventions, prepared
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt, encode, first_prompt, whole_text
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.validation import as_list, check_count

_MOST_MASKS = 4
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

    `at="all"` and `at="answer"` go on acting on the new tokens. A masked model fills its masks one at a time:
    as many as a fact's answer has tokens, or a text has marks in a row. For one mark or none, it gets the
    number of masks, up to four, that it fills most surely.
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

    def written() -> list[str]:
        found = zip(inputs, continuations(model, inputs, max_tokens), strict=True)
        return [_text(model, prompt, ids) for prompt, ids in found]

    before = written()
    with applied(model, interventions):
        return pd.DataFrame(rows).assign(before=before, after=written() if interventions else before)


def _text(model: Model, prompt: Passage, ids: list[int]) -> str:
    if model.masked:
        return model.vocabulary.text(ids).strip()
    # Decoded alone, a SentencePiece text would lose the space at its start.
    opening = [prompt.ids[prompt.answer[0] if prompt.answer else -1]]
    decode = model.vocabulary.tokenizer.backend_tokenizer.decode
    head, whole = (decode(own, skip_special_tokens=False) for own in (opening, opening + ids))
    return whole[len(head) :] if whole.startswith(head) else decode(ids, skip_special_tokens=False)


def _from_text(model: Model, text: str) -> Passage:
    if not model.masked:
        return whole_text(model, text)
    marks = _MASKS.search(text)
    asked = first_prompt(model, Fact(_MASKS.sub("[Y]", text, count=1), "的" if is_chinese(text) else "a"))
    return _with_masks(asked, len(ANSWER_MARK.findall(marks[0]))) if marks else surest_masks(model, asked)


def surest_masks(model: Model, asked: Prompt) -> Prompt:
    """The prompt with the number of masks that the model fills with words, and most surely."""
    prompts = [
        p for n in range(_MOST_MASKS) if len(p := _with_masks(asked, n + 1)) <= model.vocabulary.context
    ]
    sureness = {}
    for prompt, outcome in zip(
        prompts, run(model, list(map(Variant, prompts)), distribution=True), strict=True
    ):
        assert outcome.log_probs is not None
        best, tokens = outcome.log_probs.max(1)
        words = re.fullmatch(r"\w[\w ]*", model.vocabulary.text(tokens.tolist()).strip())
        sureness[prompt] = bool(words), best.mean().item()
    return max(sureness, key=sureness.__getitem__)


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
