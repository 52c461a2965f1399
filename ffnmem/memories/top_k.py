"""A streaming top-k for each neuron, which avoids sorting all the activations."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor

BLOCK = 16
"""Tokens are screened in blocks of this size: a block is skipped if its highest activation is too low."""

_LAST_PLACE = 2**31 - 1


class Leaders:
    """The `top_k` activations above `floor` of each neuron. Ties go to the earlier token.

    After the first few tokens, almost no activation enters a neuron's top k. The few candidates are picked
    out on the device, and merged into the sorted top k only once many have gathered.
    """

    def __init__(self, floor: Float[Tensor, " neuron"], top_k: int) -> None:
        self.top_k = top_k
        self._floor = floor
        self._floor_place = torch.full_like(floor, -1, dtype=torch.int32)
        self._entries = [(np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int32))]
        self._unsorted = 0

    def add(self, values: Float[Tensor, "token neuron"], places: Int[Tensor, " token"]) -> None:
        """Add activations, in whole blocks of tokens. The last block's padding must hold −∞."""
        blocks, block_places = values.view(-1, BLOCK, values.shape[1]), places.view(-1, BLOCK)
        peaks = blocks.amax(1)
        hopeful = self._beats(peaks, block_places.amin(1, keepdim=True), slice(None))
        bound = torch.full_like(self._floor, -torch.inf)
        if len(peaks) > self.top_k and hopeful.count_nonzero() > self.top_k * len(bound):
            bound = peaks.topk(self.top_k, dim=0, sorted=False).values.amin(0)
            hopeful &= peaks >= bound
        block, neuron = hopeful.nonzero(as_tuple=True)
        found, found_places = blocks[block, :, neuron], block_places[block]
        good = self._beats(found, found_places, neuron[:, None]) & (found >= bound[neuron, None])
        cell, token = good.nonzero(as_tuple=True)
        neurons, entries, entry_places = neuron[cell], found[cell, token], found_places[cell, token]
        self._entries.append((neurons.cpu().numpy(), entries.cpu().numpy(), entry_places.cpu().numpy()))
        self._unsorted += len(cell)
        if 2 * self._unsorted > self.top_k * len(bound):
            self.settle()

    def settle(self) -> tuple[Float[ndarray, "neuron rank"], Int[ndarray, "neuron rank"]]:
        """The leaders' activations and places, best first. An empty rank holds −∞ and −1."""
        neuron, value, place = map(np.concatenate, zip(*self._entries, strict=True))
        order = np.argsort(_sort_key(value, place))
        # On integers of 16 bits a stable sort is a radix sort.
        order = order[np.argsort(neuron[order].astype(np.min_scalar_type(len(self._floor))), kind="stable")]
        counts = np.bincount(neuron, minlength=len(self._floor))
        rank = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        order, rank = order[rank < self.top_k], rank[rank < self.top_k]
        neuron, value, place = neuron[order], value[order], place[order]
        self._entries, self._unsorted = [(neuron, value, place)], 0

        values = np.full((len(counts), self.top_k), -np.inf, dtype=np.float32)
        places = np.full(values.shape, -1, dtype=np.int32)
        values[neuron, rank], places[neuron, rank] = value, place
        self._floor = self._floor.maximum(self._floor.new_tensor(values[:, -1]))
        self._floor_place = self._floor_place.new_tensor(places[:, -1])
        return values, places

    def _beats(self, values: Tensor, places: Tensor, neurons: Tensor | slice) -> Bool[Tensor, "..."]:
        floor = self._floor[neurons]
        return (values > floor) | ((values == floor) & (places < self._floor_place[neurons]))


def _sort_key(value: Float[ndarray, " entry"], place: Int[ndarray, " entry"]) -> Int[ndarray, " entry"]:
    """An integer that sorts entries by descending value, and equal values by ascending place."""
    size = np.abs(value).view(np.int32).astype(np.int64)
    return np.where(value < 0, size, -size) * (_LAST_PLACE + 1) + place
