"""Lay variants out in rows, so that those of one prompt share the keys and values of its prefix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.model.network import Call

_WIDEST_ROW = 64
# Costs in units of one token through one block: fetching a key of the prefix, and one query reading one key.
_FETCH_COST, _READ_COST = 0.04, 0.001


@dataclass(frozen=True)
class Spans:
    """The tokens that a pass computes: `width` for each variant, from `start`, padded past `length`."""

    prompt: Int[ndarray, " variant"]
    start: Int[ndarray, " variant"]
    length: Int[ndarray, " variant"]
    width: int

    def positions(self, variants: Any) -> Int[ndarray, "*variant token"]:
        unclipped = self.start[variants][..., None] + np.arange(self.width)
        return np.minimum(unclipped, self.length[variants][..., None] - 1)


@dataclass
class Layout:
    """Where each variant's tokens lie among a pass's rows, and the position of each query and key there."""

    spans: Spans
    device: torch.device
    slot_of: Int[ndarray, " variant"]
    positions: Int[Tensor, "row query"]
    key_positions: Int[Tensor, "row key"]

    def tensor(self, indices: Any) -> Tensor:
        return torch.as_tensor(indices, dtype=torch.long, device=self.device)

    def tokens(self, variants: Any, positions: Any) -> Int[ndarray, " token"]:
        """Where positions of variants lie once the rows are flattened."""
        return self.slot_of[variants] * self.spans.width + positions - self.spans.start[variants]


class Rows(Layout):
    """The first `count` variants of a pass, as rows of slots. Spare slots repeat a variant."""

    def __init__(self, spans: Spans, count: int, device: torch.device) -> None:
        self.spans, self.device = spans, device
        self.prefix = int(spans.start[:count].max())
        self.slot_of, self.variant_in = _assign_slots(spans.prompt[:count], spans.width, self.prefix)
        self.prompt = self.tensor(spans.prompt[self.variant_in[:, 0]])
        self.positions = self.tensor(spans.positions(self.variant_in)).flatten(1)
        prefix = torch.arange(self.prefix, device=device).expand(len(self.positions), -1)
        self.key_positions = torch.cat([prefix, self.positions], dim=1)
        self._unseen = ~self._visible()
        # Most layers get the same mask and the same position embeddings, so each is indexed once.
        self._masks: dict[int, Tensor] = {}
        self._placed: dict[int, Tensor] = {}

    def pack(self, state: Float[Tensor, "variant token model"]) -> Float[Tensor, "row slot_token model"]:
        if self.variant_in.shape[1] == 1:
            return state
        return state.index_select(0, self.tensor(self.variant_in.ravel())).view(*self.positions.shape, -1)

    def unpack(self, hidden: Float[Tensor, "row slot_token model"]) -> Float[Tensor, "variant token model"]:
        if self.variant_in.shape[1] == 1:
            return hidden
        return hidden.reshape(-1, self.spans.width, hidden.shape[-1]).index_select(
            0, self.tensor(self.slot_of)
        )

    def call(self, plain: Call, dtype: torch.dtype, *, causal: bool) -> Call:
        """A block's arguments for these rows, given those for prompts that start at position 0."""
        call = dict(plain, attention_mask=self._mask(plain.get("attention_mask"), dtype, causal))
        if plain.get("position_ids") is not None:
            call["position_ids"] = self._place(plain["position_ids"])
        if plain.get("position_embeddings") is not None:
            call["position_embeddings"] = tuple(map(self._place, plain["position_embeddings"]))
        if plain.get("alibi") is not None:
            alibi = plain["alibi"]  # BLOOM's has rows and heads in one axis, and Falcon's in two.
            slopes = alibi.reshape(len(plain["attention_mask"]), -1, alibi.shape[-1])[0]
            placed = slopes[:, self.key_positions].transpose(0, 1)[:, :, None]
            call["alibi"] = placed.flatten(0, 1) if alibi.ndim == 3 else placed
        return call

    def _place(self, plain: Tensor) -> Tensor:
        if id(plain) not in self._placed:
            self._placed[id(plain)] = plain[0].to(self.device)[self.positions]
        return self._placed[id(plain)]

    def _visible(self) -> Bool[Tensor, "row query key"]:
        """A token sees the prefix up to where its variant starts, and then its own variant's tokens."""
        spans, width = self.spans, self.spans.width
        start = self.tensor(spans.start[self.variant_in]).repeat_interleave(width, dim=1)
        length = self.tensor(spans.length[self.variant_in]).repeat_interleave(width, dim=1)
        token = torch.arange(start.shape[1], device=self.device)
        real = start + token % width < length
        own = (token[:, None] // width == token // width) & (real[:, None] | (token[:, None] == token))
        return torch.cat([torch.arange(self.prefix, device=self.device) < start[..., None], own], dim=2)

    def _mask(self, plain: Tensor | None, dtype: torch.dtype, causal: bool) -> Tensor:
        """The model's own mask, sliding window included, indexed by position."""
        if id(plain) not in self._masks:
            queries, keys = self.positions[:, :, None], self.key_positions[:, None]
            unseen = self._unseen | (keys > queries) if causal else self._unseen
            if plain is None or plain.dtype == torch.bool:
                unseen = unseen if plain is None else unseen | ~plain[0, 0][queries, keys]
                mask = torch.zeros(unseen.shape, dtype=dtype, device=self.device)[:, None]
            else:  # Falcon's holds each head's ALiBi bias too.
                mask = plain[0][:, queries, keys].transpose(0, 1).to(dtype)
            self._masks[id(plain)] = mask.masked_fill_(unseen[:, None], torch.finfo(dtype).min)
        return self._masks[id(plain)]


def _assign_slots(
    prompt: Int[ndarray, " variant"], width: int, prefix: int
) -> tuple[Int[ndarray, " variant"], Int[ndarray, "row slot"]]:
    """Choose how many variants share a row: wide rows fetch the prefix less often, but hold more padding."""
    counts = np.unique(prompt, return_counts=True)[1]
    choices = np.arange(1, max(_WIDEST_ROW, prefix) // width + 1)[: counts.max()]
    if not prefix or len(choices) < 2:
        return np.arange(len(prompt)), np.arange(len(prompt))[:, None]
    rows, tokens = -(-counts // choices[:, None]), choices * width
    cost = rows.sum(1) * (tokens * (1 + _READ_COST * (prefix + tokens)) + _FETCH_COST * prefix)
    slots, rows = int(choices[cost.argmin()]), rows[cost.argmin()]
    if slots == 1:
        return np.arange(len(prompt)), np.arange(len(prompt))[:, None]

    order, first = np.argsort(prompt, kind="stable"), np.cumsum(counts) - counts
    slot_of = np.empty(len(prompt), dtype=np.int64)
    slot_of[order] = np.arange(len(prompt)) + np.repeat((np.cumsum(rows) - rows) * slots - first, counts)
    variant_in = np.repeat(order[first], rows * slots)
    variant_in[slot_of] = np.arange(len(prompt))
    return slot_of, variant_in.reshape(-1, slots)
