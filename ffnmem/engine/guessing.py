"""The answer that a model itself gives to a prompt."""

import re
from dataclasses import replace

from ffnmem.engine.batches import run
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Fact
from ffnmem.facts.wording import is_chinese
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode

_MOST_MASKS = 4
_MOST_TOKENS = 12
_MOST_CHINESE_CHARACTERS = 4


def own_answer(model: Model, prompt: str, subject: str | None = None) -> str:
    """A causal model's next word, or the run of up to four masks that a masked model fills most surely."""
    stand_in = "的" if is_chinese(prompt) else "a"
    asked = encode(model, Fact(prompt, stand_in, subject=subject))[0]
    answer = _fill_masks(model, asked) if model.masked else _next_word(model, asked)
    if not answer:
        raise ValueError(f"{model.name} puts no word after {prompt!r}. Give the answer.")
    return answer


def _fill_masks(model: Model, asked: Prompt) -> str | None:
    first, last = asked.answer[0], asked.answer[-1]
    prompts = [
        replace(
            asked,
            ids=asked.ids[:first] + asked.ids[first : first + 1] * n + asked.ids[last + 1 :],
            answer=tuple(range(first, first + n)),
            targets=asked.targets[:1] * n,
        )
        for n in range(1, _MOST_MASKS + 1)
    ]
    fitting = [Variant(prompt) for prompt in prompts if len(prompt) <= model.vocabulary.context]
    sureness = {}
    for outcome in run(model, fitting, distribution=True):
        assert outcome.log_probs is not None
        best, tokens = outcome.log_probs.max(1)
        sureness[model.vocabulary.text(tokens.tolist()).strip()] = best.mean().item()
    return max(
        (text for text in sureness if re.fullmatch(r"\w[\w ]*", text)), key=sureness.__getitem__, default=None
    )


def _next_word(model: Model, asked: Prompt) -> str | None:
    stem = asked.ids[: asked.answer[0] + 1]
    written: list[int] = []
    word = None
    for _ in range(min(_MOST_TOKENS, model.vocabulary.context - len(stem) + 1)):
        ids = (*stem, *written)
        step = replace(asked, ids=ids, answer=(len(ids) - 1,), targets=asked.targets[:1])
        written += run(model, [Variant(step)], ranks=True)[0].prediction
        text = model.vocabulary.tokenizer.decode(written).strip().rstrip("\ufffd")
        word = re.match(r"\W*\w+", text)
        if word and word.end() < len(text):
            break
    if word is None:
        return None
    return word[0][:_MOST_CHINESE_CHARACTERS] if is_chinese(word[0]) else word[0]
