"""A model's tokenizer, with the special tokens and the context length that go with it."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ffnmem.facts.wording import Characters, is_chinese, shifted
from ffnmem.model.templates import Template

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
# A letter that no WordPiece vocabulary has. What follows it is tokenised as the rest of a word.
_STEM = "\ua66e"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """`opening` and `closing` are the special tokens around every text. `context` counts them too.

    `template` is the chat template, if questions go through one.
    """

    tokenizer: Any
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    context: int
    template: Template | None = None

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        *,
        masked: bool,
        prepend_bos: bool | None,
        context: int,
        template: Template | None = None,
    ) -> "Vocabulary":
        if not tokenizer.is_fast:
            raise ValueError("The model's tokenizer gives no character offsets. It needs a tokenizer.json.")
        encoded = tokenizer("a", return_special_tokens_mask=True)
        ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
        if all(special) or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("The model's tokenizer is empty. Is its tokenizer.json or vocabulary missing?")
        opening, closing = ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]
        if prepend_bos is False:
            opening = []
        elif prepend_bos and not opening:
            if tokenizer.bos_token_id is None:
                raise ValueError("prepend_bos=True, but the model's tokenizer has no BOS token.")
            opening = [tokenizer.bos_token_id]
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return cls(tokenizer, tuple(opening), tuple(closing) if masked else (), context, template)

    def split(self, text: str) -> tuple[list[int], list[Characters]]:
        """Token ids without special tokens, and the characters that each one covers."""
        encoded = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def split_at(self, text: str, start: int, end: int) -> tuple[list[int], list[Characters]]:
        """Tokenise the text whole or, if a token would straddle `start` or `end`, in three parts.

        The space that SentencePiece adds before a text covers no character, so it is part of no answer.
        """
        ids, spans = self.split(text)
        if any(first < cut < last for first, last in spans for cut in (start, end)):
            ids, spans = [], []
            for left, right in ((0, start), (start, end), (end, len(text))):
                part_ids, part_spans = self._split_after(text[:left], text[left:right])
                ids += part_ids
                spans += shifted(part_spans, left)
        space = self.tokenizer.backend_tokenizer.token_to_id("▁")
        return ids, [
            (first, first if token == space and text[first:last].strip(" ▁") else last)
            for token, (first, last) in zip(ids, spans, strict=True)
        ]

    def _split_after(self, before: str, text: str) -> tuple[list[int], list[Characters]]:
        """Tokenise text that goes on from `before`: with no added space, and as `##est` within a word."""
        starts_word = not before[-1:].isalnum() or is_chinese(before[-1:])
        if not before or (self._spaces_every_token and starts_word):
            return self.split(text)
        stem = _STEM * self._spaces_every_token
        encoded = self._continuing.encode(stem + text, add_special_tokens=False)
        skip = encoded.tokens[:1] == [stem]
        spans = [(max(first - len(stem), 0), last - len(stem)) for first, last in encoded.offsets]
        return encoded.ids[skip:], spans[skip:]

    @cached_property
    def _continuing(self) -> Any:
        """The tokenizer without what it does at the start of a text."""

        def without_space(rule: dict[str, Any]) -> dict[str, Any]:
            if rule.get("type") == "Prepend":
                return {"type": "Sequence", "normalizers": []}
            changes: dict[str, Any] = {
                "Metaspace": {"prepend_scheme": "never"},
                "ByteLevel": {"add_prefix_space": False},
            }
            return rule | changes.get(str(rule.get("type")), {})

        rules = json.loads(self.tokenizer.backend_tokenizer.to_str(), object_hook=without_space)
        if self._spaces_every_token:
            rules["model"]["vocab"].setdefault(_STEM, len(self.tokenizer))
        return Tokenizer.from_str(json.dumps(rules))

    def framed(
        self, ids: Sequence[int], tokens: Sequence[str]
    ) -> tuple[tuple[int, ...], tuple[str, ...], int]:
        """The tokens and labels with the special tokens added, and how many lead. A BOS is never doubled."""
        opening = () if tuple(ids[: len(self.opening)]) == self.opening else self.opening
        name = self.tokenizer.backend_tokenizer.id_to_token
        labels = (*map(name, opening), *tokens, *map(name, self.closing))
        return (*opening, *ids, *self.closing), labels, len(opening)

    def tokenizer_copy(self) -> Any:
        """A tokenizer for users to call, which adds the same special tokens as `framed`."""
        own = copy.deepcopy(self.tokenizer)
        if tuple(own("")["input_ids"]) != self.opening + self.closing:
            opening, closing = (own.convert_ids_to_tokens(list(ids)) for ids in (self.opening, self.closing))
            own.backend_tokenizer.post_processor = TemplateProcessing(
                single=[*opening, "$A", *closing],
                special_tokens=list(zip(opening + closing, self.opening + self.closing, strict=True)),
            )
        return own

    def continuation(self, last: int, ids: Sequence[int]) -> str:
        """The text that tokens add after the token `last`. Decoded alone, it could lose its first space."""
        decode = self.tokenizer.backend_tokenizer.decode
        head, whole = (decode(own, skip_special_tokens=False) for own in ([last], [last, *ids]))
        return whole[len(head) :] if whole.startswith(head) else decode(list(ids), skip_special_tokens=False)

    def text(self, ids: Sequence[int]) -> str:
        """Tokens as readable text. A byte that is only part of a character is shown as `\\xe6`."""
        backend = self.tokenizer.backend_tokenizer
        text = backend.decode(list(ids), skip_special_tokens=False)
        if "\ufffd" in text:
            pieces = "".join(backend.id_to_token(token) or "" for token in ids)
            if set(pieces) <= _BYTES.keys():
                return bytes(map(_BYTES.__getitem__, pieces)).decode(errors="backslashreplace")
        if self._spaces_every_token:
            return re.sub(r"(\S) (?=(\S))", lambda m: m[1] if is_chinese(m[1] + m[2]) else m[0], text)
        return text

    @cached_property
    def unknown(self) -> tuple[int | None, str]:
        """The id and the name of the token that stands for text outside the vocabulary."""
        return self.tokenizer.unk_token_id, self.tokenizer.unk_token

    @property
    def sink(self) -> int:
        """A token that says nothing, to open a text with."""
        named = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, *self.split("\n")[0])
        return next(token for token in named if token is not None)

    @cached_property
    def _spaces_every_token(self) -> bool:
        return type(self.tokenizer.backend_tokenizer.model).__name__ == "WordPiece"

    @cached_property
    def fingerprint(self) -> str:
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        parts = [rules["normalizer"], rules["pre_tokenizer"], rules["model"], self.opening, self.closing]
        parts += [repr(self.template)] if self.template else []
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
