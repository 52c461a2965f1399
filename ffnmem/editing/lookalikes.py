"""Subjects that end as the edited one does, and must not be edited with it.

The key of 法国 is taken at 国, and is nearly that of 德国 or 泰国. Ordinary text has too few of them for the
second moment to tell them apart, so an edit of one would move them all.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from ffnmem.editing.training_prompts import write_at
from ffnmem.facts.wording import is_chinese
from ffnmem.model.kernels import linear
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


def lookalikes(model: Model, site: Sequence[Prompt], count: int) -> list[Prompt]:
    """A site's prompts in turn, each with a similar token in place of the subject's first.

    Only a subject whose key follows one whole word has any. Changing part of a word, or of a longer name,
    gives no real subject, and sparing those made edits disturb ordinary text ten times as much.
    """
    places = [(prompt, write_at(prompt) - 1) for prompt in site if _follows_one_word(prompt)]
    if not places or not count:
        return []
    last, at = places[-1]
    return [
        replace(prompt, ids=(*prompt.ids[:at], token, *prompt.ids[at + 1 :]))
        for token, (prompt, at) in zip(_similar(model, last.ids[at], count), cycle(places))
    ]


def _follows_one_word(prompt: Prompt) -> bool:
    first = prompt.tokens[prompt.last_mention[0]].strip()
    whole = is_chinese(first) or first in str(prompt.fact.subject).split()
    return whole and write_at(prompt) == prompt.last_mention[0] + 1


def _similar(model: Model, token: int, count: int) -> list[int]:
    """The tokens with the nearest embeddings by cosine, less those that differ only in case or spacing."""
    table = model.network.hf.get_input_embeddings().weight.detach()[: len(model.vocabulary.tokenizer)]
    cosines = linear(table[token][None], table)[0] / table.norm(dim=1).float().clamp(min=1e-12)
    nearest = cosines.topk(min(2 * count + 8, len(table))).indices.tolist()

    def spelling(one: int) -> str:
        return model.vocabulary.text([one]).strip(" #").casefold()

    return list(islice((other for other in nearest if spelling(other) != spelling(token)), count))
