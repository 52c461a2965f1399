"""Which neurons, and which word of a sentence, a reading is about."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from ffnmem.engine.neurons import Neurons, as_pairs
from ffnmem.facts.wording import Span, mentions
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Excerpt, excerpts

_MARK = re.compile(r"\[\[(.+?)\]\]")


def pairs_or_all(model: Model, neurons: Neurons | None) -> Int[ndarray, "neuron 2"]:
    if neurons is None:
        return np.indices((model.n_layers, model.n_neurons)).reshape(2, -1).T
    return as_pairs(model, neurons)


def find_word(model: Model, text: str, word: str | None) -> tuple[Excerpt, Sequence[int]]:
    """A sentence as the model's input, and the positions of `[[its marked word]]` or its last `word`."""
    text, (start, end) = _unmarked(text, word)
    inputs = excerpts(model, [text])
    excerpt = next(inputs, None)
    if next(inputs, None):
        raise ValueError(
            f"{text[:40]!r}… is past the limit of {model.name}, {model.vocabulary.context} tokens."
        )
    spans = zip(excerpt.body, excerpt.spans, strict=True) if excerpt else ()
    positions = [position for position, (first, last) in spans if last > start and first < end]
    unknown = model.vocabulary.tokenizer.unk_token_id
    if not excerpt or all(excerpt.ids[position] == unknown for position in positions):
        raise ValueError(f"The word {text[start:end]!r} is not in {model.name}'s vocabulary.")
    return excerpt, positions


def _unmarked(text: str, word: str | None) -> tuple[str, Span]:
    if not isinstance(text, str):
        raise ValueError(f"A sentence must be text, not {text!r:.80}.")
    if word is not None and not (isinstance(word, str) and word.strip()):
        raise ValueError(f"word must be text that isn't blank, not {word!r:.80}.")
    marks = list(_MARK.finditer(text))
    if len(marks) > 1:
        raise ValueError(f"{text!r:.80} marks {len(marks)} words. Mark one.")
    if marks:
        start = marks[0].start()
        return _MARK.sub(r"\1", text), (start, start + len(marks[0][1]))
    if word is None:
        raise ValueError(f"{text!r:.80} marks no word. Write it [[like this]], or give word=.")
    if not (found := mentions(text, word)):
        raise ValueError(f"The word {word!r} is not in {text!r:.80}.")
    return text, found[-1]
