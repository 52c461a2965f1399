"""Find the word of a sentence at which activations are to be read."""

import re
from collections.abc import Sequence

from ffnmem.facts.wording import Characters, mentions
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, whole_text

_MARK = re.compile(r"\[\[(.+?)\]\]")


def find_word(model: Model, text: str, word: str | None) -> tuple[Passage, Sequence[int]]:
    """A sentence as the model's input, and the positions of `[[its marked word]]` or its last `word`."""
    text, (start, end) = _unmarked(text, word)
    excerpt = whole_text(model, text)
    positions = excerpt.covering([(start, end)])
    unknown = model.vocabulary.tokenizer.unk_token_id
    if all(excerpt.ids[position] == unknown for position in positions):
        raise ValueError(f"The word {text[start:end]!r} is not in {model.name}'s vocabulary.")
    return excerpt, positions


def _unmarked(text: str, word: str | None) -> tuple[str, Characters]:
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
