"""A model's tokenizer, with the special tokens and the context length that go with it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ffnmem.facts.wording import Characters, is_chinese

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """`opening` and `closing` are the special tokens around every text. `context` counts them too."""

    tokenizer: Any
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    context: int

    @classmethod
    def of(cls, tokenizer: Any, *, masked: bool, prepend_bos: bool | None, context: int) -> "Vocabulary":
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
        return cls(tokenizer, tuple(opening), tuple(closing) if masked else (), context)

    def split(self, text: str) -> tuple[list[int], list[Characters]]:
        """Token ids without special tokens, and the characters that each one covers."""
        encoded = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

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
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
