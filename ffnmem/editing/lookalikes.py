"""Subjects whose keys are nearly the edited subject's, and which must not be edited with it.

The key of 澳大利亚 is taken at 亚, and is nearly that of 保加利亚. Ordinary text has too few such names for
the second moment to tell them apart, so an edit of one would move them all.
"""

import random
from functools import cached_property
from itertools import cycle, islice, zip_longest

from jaxtyping import Float
from torch import Tensor

from ffnmem.facts.load import load_facts
from ffnmem.facts.wording import is_chinese, language_of
from ffnmem.model.kernels import linear
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


class Lookalikes:
    """Makes up names from the bundled subjects, and from the tokens with the nearest embeddings."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._heads: dict[str, list[list[int]]] = {}
        self._table = model.network.hf.get_input_embeddings().weight.detach()[
            : len(model.vocabulary.tokenizer)
        ]

    def of(self, prompt: Prompt, count: int) -> list[str]:
        """Up to `count` invented names that resemble the subject, made in three ways in turn.

        The first way puts the start of a bundled subject before an ending of this subject. The second
        replaces the tokens before the ending by tokens with similar embeddings. The third replaces one
        one-token word by a similar token. An ending is the subject's last token, or a longer suffix that
        starts at a word or a Chinese character. For a subject of one token, the names are just the similar
        tokens.
        """
        ids, subject = [prompt.ids[position] for position in prompt.last_mention], str(prompt.fact.subject)
        last = len(ids) - 1
        starts = [
            n for n, at in enumerate(prompt.last_mention) if not n or _starts_word(prompt.tokens[at], subject)
        ]
        cuts = sorted({last, *starts} - {0}, reverse=True)
        similar = self._similar(ids[: max(last, 1)], count)
        if not all(similar):
            return []
        words = [n for n in starts if n + 1 in starts] if last else [0]
        kinds = [
            (head + ids[cut:] for head, cut in zip(self._other_heads(subject), cycle(cuts))),
            (
                [own[n % len(own)] for own in similar[:cut]] + ids[cut:]
                for n, cut in zip(range(count), cycle(cuts))
            ),
            (
                [*ids[:at], similar[at][n // len(words) % len(similar[at])], *ids[at + 1 :]]
                for n, at in zip(range(count), cycle(words))
            ),
        ]
        names = (
            self.model.vocabulary.text(own).strip() for turn in zip_longest(*kinds) for own in turn if own
        )
        return [name for name in dict.fromkeys(names) if name not in ("", subject) and "\ufffd" not in name][
            :count
        ]

    def _other_heads(self, subject: str) -> list[list[int]]:
        """The bundled subjects in the same script, less their last tokens, in a fixed random order."""
        if (language := language_of(subject)) not in self._heads:
            names = sorted({str(fact.subject) for fact in load_facts("bundled", language=language)})
            random.Random(0).shuffle(names)
            spelt = (self.model.vocabulary.split(" " * (language == "en") + name)[0] for name in names)
            self._heads[language] = [ids[:-1] or ids for ids in spelt]
        return self._heads[language]

    def _similar(self, tokens: list[int], count: int) -> list[list[int]]:
        """Each token's nearest by cosine: letters or digits that neither contain it nor are part of it."""
        cosines = linear(self._table[tokens], self._table) / self._lengths
        nearest = cosines.topk(min(4 * count + 8, len(self._table))).indices.tolist()

        def differ(one: int, other: int) -> bool:
            a, b = (self.model.vocabulary.text([token]).strip(" #").casefold() for token in (one, other))
            return a not in b and b not in a and b.isalnum()

        return [
            list(islice((other for other in own if differ(token, other)), count))
            for token, own in zip(tokens, nearest, strict=True)
        ]

    @cached_property
    def _lengths(self) -> Float[Tensor, " vocabulary"]:
        return self._table.norm(dim=1).float().clamp(min=1e-12)


def is_mostly_ending(prompt: Prompt) -> bool:
    """Whether the subject's last token is all of it, follows just one whole word, or is a Chinese character.

    Such a key says little about what precedes that token, so these subjects need their look-alikes most.
    """
    first, subject = prompt.tokens[prompt.last_mention[0]].strip(), str(prompt.fact.subject)
    return is_chinese(subject[-1]) or (len(prompt.last_mention) <= 2 and first in subject.split())


def _starts_word(piece: str, subject: str) -> bool:
    return is_chinese(piece) or piece.startswith(" ") or f" {piece}" in subject
