"""Sequence packing: lay several variants end to end in each row of a batch, to avoid padding.

The attention mask keeps the variants of a row apart, and each token keeps its own position. Variants in one
row that have the same prefix share one copy of its cached keys and values.
"""

import heapq
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.uploads import Upload, Uploads
from ffnmem.model.network import Call

WIDEST_ROW = 64
# Variants of up to this many tokens fill rows evenly in any order.
NARROW = 4
# Costs in units of one token through one block: fetching a key of a prefix, and one query reading one key.
_FETCH_COST, _READ_COST = 0.04, 0.001


@dataclass(frozen=True)
class Spans:
    """What a pass computes of each variant: `width` tokens from the position `start`.

    `prefix` holds the trunk's slots of the earlier positions, and then -1.
    """

    start: Int[ndarray, " variant"]
    width: Int[ndarray, " variant"]
    prefix: Int[ndarray, "variant position"]

    def tokens(self, variants: range) -> tuple[Int[ndarray, " token"], Int[ndarray, " token"]]:
        """The variant and the position of each token of some variants, in order."""
        widths = self.width[variants.start : variants.stop]
        owners = np.repeat(np.arange(variants.start, variants.stop), widths)
        return owners, np.arange(len(owners)) - np.repeat(widths.cumsum() - widths, widths) + self.start[
            owners
        ]

    @cached_property
    def prefix_name(self) -> Int[ndarray, " variant"]:
        """The last slot of each prefix, which equal prefixes share."""
        return np.c_[np.full(len(self.start), -1), self.prefix][np.arange(len(self.start)), self.start]

    @cached_property
    def common(self) -> int:
        """The number of leading positions whose slots are the same in all the prefixes that aren't empty."""
        own = self.prefix[self.start > 0]
        return int((own == own[:1]).all(0).cumprod().sum())


@dataclass
class Layout:
    """Where tokens lie among a pass's rows, and the position of each query and key there.

    Once the rows are flattened, a variant's token is at its position plus the variant's `offset`.
    """

    uploads: Uploads
    offset: Int[ndarray, " variant"]
    positions: Upload
    key_positions: Upload

    def tokens(self, variants: Any, positions: Any) -> Int[ndarray, " token"]:
        return self.offset[variants] + positions


class Rows(Layout):
    """The layout of a pass's first `count` variants. Unless `packed`, each has its own row, in order."""

    def __init__(self, spans: Spans, count: int, uploads: Uploads, *, packed: bool) -> None:
        widths = spans.width[:count]
        row = _best_rows(spans, count) if packed and count > 1 else np.arange(count)
        order, loads = np.argsort(row, kind="stable"), np.bincount(row, widths).astype(int)
        self.shape, self.uploads = (len(loads), int(loads.max())), uploads
        first = np.empty(count, dtype=int)
        first[order] = widths[order].cumsum() - widths[order]
        first += row * self.shape[1] - (loads.cumsum() - loads)[row]
        self.offset = first - spans.start[:count]

        variants, positions = spans.tokens(range(count))
        self.real = self.tokens(variants, positions)
        positions = self.placed(positions)
        # Each token of padding is a variant of its own, so it attends to itself alone.
        self._variant = uploads.add(self.placed(variants, -1 - np.arange(positions.size)))
        slots, key_positions = _row_prefixes(spans, row)
        self.prefix, self.prefix_slots = slots.shape[1], uploads.add(slots.clip(0))
        self._seen = uploads.add(slots), uploads.add(np.r_[spans.prefix[:count], spans.prefix[:1] * 0 - 1])
        self.positions, self.key_positions = (
            uploads.add(positions),
            uploads.add(np.c_[key_positions, positions]),
        )
        # Most layers get the same mask and the same position embeddings, so each is indexed once.
        self._masks: dict[int, Tensor] = {}
        self._placed: dict[int, Tensor] = {}

    def placed(self, by_token: Int[ndarray, " token"], padding: Any = 0) -> Int[ndarray, "row query"]:
        """A number for each of the variants' tokens, put where that token lies."""
        flat = np.zeros(self.shape[0] * self.shape[1], dtype=int) + padding
        flat[self.real] = by_token
        return flat.reshape(self.shape)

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
            placed = slopes[:, self.key_positions()].transpose(0, 1)[:, :, None]
            call["alibi"] = placed.flatten(0, 1) if alibi.ndim == 3 else placed
        return call

    def _place(self, plain: Tensor) -> Tensor:
        if id(plain) not in self._placed:
            self._placed[id(plain)] = plain[0].to(self.uploads.device)[self.positions()]
        return self._placed[id(plain)]

    @cached_property
    def _unseen(self) -> Bool[Tensor, "row query key"]:
        """A token sees its own variant's prefix and tokens."""
        variant, (slots, prefixes) = self._variant()[..., None], (upload() for upload in self._seen)
        own = prefixes[variant.clamp(min=-1), self.key_positions()[:, None, : self.prefix]]
        return torch.cat([(own != slots[:, None]) | (own < 0), variant != variant.mT], dim=2)

    def _mask(self, plain: Tensor | None, dtype: torch.dtype, causal: bool) -> Tensor:
        """The model's own mask, sliding window included, indexed by position."""
        if id(plain) not in self._masks:
            queries, keys = self.positions()[:, :, None], self.key_positions()[:, None]
            unseen = self._unseen | (keys > queries) if causal else self._unseen
            if plain is None or plain.dtype == torch.bool:
                unseen = unseen if plain is None else unseen | ~plain[0, 0][queries, keys]
                mask = torch.zeros(unseen.shape, dtype=dtype, device=unseen.device)[:, None]
            else:  # Falcon's holds each head's ALiBi bias too.
                mask = plain[0][:, queries, keys].transpose(0, 1).to(dtype)
            self._masks[id(plain)] = mask.masked_fill_(unseen[:, None], torch.finfo(dtype).min)
        return self._masks[id(plain)]


def _row_prefixes(
    spans: Spans, row: Int[ndarray, " variant"]
) -> tuple[Int[ndarray, "row key"], Int[ndarray, "row key"]]:
    """The slots that the variants of each row need, padded with -1, and the positions of those slots."""
    distinct = _distinct_prefixes(spans, row)
    variant, position = np.nonzero(spans.prefix[distinct] >= 0)
    rows, slots = row[distinct][variant], spans.prefix[distinct][variant, position]
    kept = np.unique(rows * (slots.max(initial=0) + 1) + slots, return_index=True)[1]
    counts = np.bincount(rows[kept], minlength=row.max() + 1)
    where = rows[kept], np.arange(len(kept)) - np.repeat(counts.cumsum() - counts, counts)
    table, positions = np.full((len(counts), counts.max()), -1), np.zeros((len(counts), counts.max()), int)
    table[where], positions[where] = slots[kept], position[kept]
    return table, positions


def _distinct_prefixes(spans: Spans, row: Int[ndarray, " variant"]) -> Int[ndarray, " distinct"]:
    """One variant for each prefix of each row."""
    names = spans.prefix_name[: len(row)] + 1
    return np.unique(row * (names.max() + 1) + names, return_index=True)[1]


def _best_rows(spans: Spans, count: int) -> Int[ndarray, " variant"]:
    """Assign each variant to a row, by the cheapest of a few layouts.

    Wide rows need less padding and fewer copies of each prefix, but attention over them costs more.
    """
    widths, starts = spans.width[:count], spans.start[:count]
    most = max(WIDEST_ROW, starts.max(), widths.max()) / widths.mean()
    sizes = np.geomspace(1, max(1, min(most, count)), 5).round()[1:]

    def cost(row: ndarray) -> float:
        own = _distinct_prefixes(spans, row)
        keys = spans.common + np.bincount(row[own], (starts[own] - spans.common).clip(0)).max()
        width = np.bincount(row, widths).max()
        return (row.max() + 1) * (width * (1 + _READ_COST * (keys + width)) + _FETCH_COST * keys)

    fill = _in_order if widths.max() <= max(NARROW, widths.min()) else _widest_first
    choices = (fill(spans, count, rows) for rows in np.unique(np.ceil(count / sizes[sizes > 1])).astype(int))
    return min([np.arange(count), *choices], key=cost)


def _in_order(spans: Spans, count: int, rows: int) -> Int[ndarray, " variant"]:
    """Variants with the same prefix go side by side, and the line is cut into equal parts."""
    order, row = np.argsort(spans.prefix_name[:count], kind="stable"), np.empty(count, dtype=int)
    ends = spans.width[order].cumsum()
    row[order] = np.unique((ends - 1) * rows // ends[-1], return_inverse=True)[1]
    return row


def _widest_first(spans: Spans, count: int, rows: int) -> Int[ndarray, " variant"]:
    """Each variant goes to the emptiest row."""
    loads, row, widths = [(0, number) for number in range(rows)], [0] * count, spans.width.tolist()
    for variant in np.argsort(-spans.width[:count], kind="stable").tolist():
        load, row[variant] = loads[0]
        heapq.heapreplace(loads, (load + widths[variant], row[variant]))
    return np.array(row)
