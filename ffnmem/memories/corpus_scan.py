"""Scanning a corpus for triggers, a stretch of about `TOKENS` tokens at a time, to bound the memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int, UInt64
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import scan
from ffnmem.engine.reading import ordinary_positions
from ffnmem.memories.tally import Tally, earliest_twins, used_places
from ffnmem.memories.top_k import BLOCK, Leaders
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, excerpts

TOKENS = 32_768
# A text that is too long for the model is read in windows, which overlap by this many tokens.
OVERLAP = 64
# Tokens of context shown before a trigger, and after it in a masked model, which sees both sides.
_BEFORE, _AFTER = 16, 6


@dataclass(frozen=True)
class Search:
    """The neurons to scan, with the options of `find_triggers`.

    A neuron whose sign is −1 is searched for its lowest activations.
    """

    pairs: Int[ndarray, "neuron 2"]
    signs: Float[ndarray, " neuron"]
    top_k: int
    threshold: float
    shading: bool


@dataclass(frozen=True)
class Piece:
    """One window of text number `text`. Past the overlap, it starts at that text's token number `first`."""

    excerpt: Passage
    text: int
    first: int


def stretches(model: Model, texts: Iterable[str]) -> Iterator[tuple[list[Piece], int]]:
    """Each stretch's windows, and how many texts end in it. Texts are numbered from 0 in each stretch."""
    pieces: list[Piece] = []
    ended = size = 0
    for text in texts:
        first = 0
        for excerpt in excerpts(model, [text], overlap=OVERLAP):
            if size >= TOKENS:
                yield pieces, ended
                pieces, ended, size = [], 0, 0
            pieces.append(Piece(excerpt, ended, first))
            first, size = first + len(excerpt.body), size + len(excerpt)
        ended += 1
    yield pieces, ended


class Stretch:
    """Scans one stretch. A token's `place` is its index in the stretch, with overlaps counted once."""

    def __init__(self, model: Model, search: Search, pieces: Sequence[Piece]) -> None:
        self.model, self.search, self.pieces = model, search, pieces
        self._starts = np.cumsum([0, *(len(piece.excerpt.body) for piece in pieces)])
        self._start_of = {piece.excerpt: int(at) for piece, at in zip(pieces, self._starts, strict=False)}
        layers = search.pairs[:, 0]
        self._members = {layer: np.flatnonzero(layers == layer) for layer in np.unique(layers).tolist()}
        self._totals = np.zeros((2, len(layers)))
        self._leaders: dict[int, Leaders] = {}
        self._rows: tuple[Sequence[Passage], Tensor, Tensor, int] | None = None
        self._all = np.full((self._starts[-1] if search.shading else 0, len(layers)), np.nan, np.float32)

    def tally(self, texts: int, floor: Float[ndarray, " neuron"]) -> Tally:
        """Read the pieces, and keep the triggers that are stronger than `floor`."""
        model, search = self.model, self.search
        for layer, members in self._members.items():
            self._leaders[layer] = Leaders(torch.tensor(floor[members], device=model.device), search.top_k)
        inputs = [excerpt for excerpt in self._start_of if ordinary_positions(model, excerpt)]
        scan(model, sorted(inputs, key=len, reverse=True), self._observe, layers=self._members)
        if not np.isfinite(self._totals).all():
            raise ValueError(f"Some of {model.name}'s activations on the corpus are not finite.")

        values = np.empty((len(floor), search.top_k), dtype=np.float32)
        places = np.empty(values.shape, dtype=np.int32)
        for layer, members in self._members.items():
            values[members], places[members] = self._leaders[layer].settle()
        views = np.concatenate([np.empty(0, np.uint64), *map(self._views, self._start_of)])
        places = earliest_twins(places, views)
        used, renumbered = used_places(places.ravel(), self._starts[-1])
        best = pd.DataFrame({"activation": values.ravel(), "place": renumbered})
        if search.shading:
            shades = [self._shades(int(place), row) for (row, _), place in np.ndenumerate(places)]
            best[["pieces", "activations"]] = pd.DataFrame(shades, dtype=object)
        totals = pd.DataFrame({"sum": self._totals[0], "fired": self._totals[1]})
        tokens = sum(len(ordinary_positions(model, excerpt)) for excerpt in inputs)
        return Tally(totals, best, self._describe(used).assign(view=views[used]), texts, tokens)

    def _observe(self, rows: Sequence[Passage], layer: int, x: Float[Tensor, "row position neuron"]) -> None:
        if self._rows is None or self._rows[0] is not rows:
            self._rows = rows, *self._layout(rows, x.shape[1])
        _, tokens, places, count = self._rows
        members, flat = self._members[layer], x.flatten(0, 1)
        neurons, signs = self.search.pairs[members, 1], self.search.signs[members]
        if not np.array_equal(neurons, np.arange(flat.shape[1])):
            flat = flat.index_select(1, torch.from_numpy(neurons).to(flat.device))
        values = flat.index_select(0, tokens).float()
        own = values[:count]
        self._totals[0, members] += own.sum(0).cpu().numpy()
        if self.search.shading:
            self._all[places[:count, None].cpu().numpy(), members] = own.cpu().numpy()
        if (signs < 0).any():
            own *= own.new_tensor(signs)
        values[count:] = -torch.inf
        self._leaders[layer].add(values, places)
        self._totals[1, members] += own.gt_(self.search.threshold).sum(0).cpu().numpy()

    def _layout(self, rows: Sequence[Passage], width: int) -> tuple[Tensor, Tensor, int]:
        """A batch's ordinary tokens as indices and as places, padded to whole blocks, and their count."""
        parts = []
        for row, excerpt in enumerate(rows):
            own = np.array(ordinary_positions(self.model, excerpt))
            parts.append([own + row * width, own - excerpt.body.start + self._start_of[excerpt]])
        both = np.hstack(parts)
        filled = np.pad(both, [(0, 0), (0, -both.shape[1] % BLOCK)], mode="edge")
        tokens, places = torch.from_numpy(filled).to(self.model.device, torch.int32)
        return tokens, places, both.shape[1]

    def _views(self, excerpt: Passage) -> UInt64[ndarray, " token"]:
        """A hash of each token's position and visible context. Equal hashes mean equal activations."""
        own = pd.util.hash_array(np.array(excerpt.ids, dtype=np.int64) + (np.arange(len(excerpt)) << 32))
        return (own + own.sum() if self.model.masked else own.cumsum())[excerpt.body]

    def _describe(self, places: Int[ndarray, " place"]) -> pd.DataFrame:
        rows = []
        owners = self._owner(places)
        for number, index in zip(owners.tolist(), (places - self._starts[owners]).tolist(), strict=True):
            piece = self.pieces[number]
            text, spans, shown = piece.excerpt.sentence, piece.excerpt.spans, self._shown(piece, index)
            (start, end), left = spans[index], spans[shown[0]][0]
            context = text[left : spans[shown[-1]][1]]
            rows.append((text[start:end], context, start - left, end - left, piece.text, piece.first + index))
        kinds = {"token": "str", "context": "str"} | dict.fromkeys(
            ["start", "end", "text", "position"], "int64"
        )
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    def _shades(self, place: int, row: int) -> tuple[list[str], list[float]]:
        """A trigger's context cut at its tokens, and the neuron's activation on each part."""
        parts: list[str] = []
        shades: list[float] = []
        if place >= 0:
            number = self._owner(place)
            piece, sign = self.pieces[number], self.search.signs[row]
            shown = self._shown(piece, place - self._starts[number])
            done = piece.excerpt.spans[shown[0]][0]
            for index in shown:
                start, end = piece.excerpt.spans[index]
                value = float(np.nan_to_num(self._all[self._starts[number] + index, row]))
                if parts and start < done:  # the bytes of one character
                    parts[-1] += piece.excerpt.sentence[done:end]
                    shades[-1] = max(shades[-1], value, key=lambda shade: sign * shade)
                else:
                    parts.append(piece.excerpt.sentence[done:end])
                    shades.append(value)
                done = max(done, end)
        return parts, shades

    def _owner(self, places: Any) -> Any:
        return np.searchsorted(self._starts, places, side="right") - 1

    def _shown(self, piece: Piece, index: int) -> range:
        after = _AFTER if self.model.masked else 0
        return range(max(index - _BEFORE, 0), min(index + 1 + after, len(piece.excerpt.spans)))
