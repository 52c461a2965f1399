"""The answer's log-probability with each cell restored: measured, or estimated from one gradient."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import Batch
from ffnmem.engine.variants import Change, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Prompt
from ffnmem.tracing.grid import Cell
from ffnmem.tracing.pairs import Pair

# Variants go to the engine this many at a time, which fills its batches and bounds the memory.
_VARIANTS_PER_CALL = 4096


def measured(
    batch: Batch[Prompt],
    pairs: Sequence[Pair],
    cells: Mapping[Prompt, Sequence[Cell]],
    hold: Site | None,
    advance: Callable[[float], None],
) -> list[Float[ndarray, " cell"]]:
    """Restore each cell and run the model. A cell that can't affect the answer is not run."""
    logprobs = [np.full(len(cells[pair.clean.prompt]), pair.corrupted.logprob) for pair in pairs]
    work = (
        (row, columns, variant)
        for row, pair in zip(logprobs, pairs, strict=True)
        for columns, variant in _variants(batch.model, pair, cells[pair.clean.prompt], hold)
    )
    left = float(len(pairs))
    while some := list(islice(work, _VARIANTS_PER_CALL)):
        outcomes = batch.run(variant for *_, variant in some)
        for (row, columns, _), outcome in zip(some, outcomes, strict=True):
            row[columns] = outcome.logprob
        done = sum(len(columns) / len(row) for row, columns, _ in some)
        advance(done)
        left -= done
    advance(left)
    return logprobs


def estimated(pair: Pair, cells: Sequence[Cell]) -> Float[ndarray, " cell"]:
    """A first-order estimate of each cell's log-probability (attribution patching).

    It can overshoot, so it is capped at the clean log-probability, or at the corrupted one plus a nat if
    that is higher.
    """
    terms = {site: pair.first_order(site).sum(-1).cpu().numpy() for site in pair.corrupted.gradients}
    gains = [
        terms[cell.site][
            cell.layers.start : cell.layers.stop, list(pair.sources(cell.restored).values())
        ].sum()
        for cell in cells
    ]
    ceiling = min(max(pair.clean.logprob, pair.corrupted.logprob + 1), 0.0)
    return np.minimum(pair.corrupted.logprob + np.array(gains, dtype=float), ceiling)


def _variants(
    model: Model, pair: Pair, cells: Sequence[Cell], hold: Site | None
) -> Iterator[tuple[list[int], Variant]]:
    """The runs that the cells need, each with its cells' indices. Cells with the same change share one."""
    top, prompt = model.n_layers - 1, pair.corrupted.prompt
    untouched = 0 if model.masked else pair.shared_start()

    @cache
    def restore(site: Site, layer: int, positions: tuple[int, ...]) -> Change:
        sources = pair.sources(positions)
        clean = _rows(pair.clean.values[site][layer], list(sources.values()))
        if site == "residual" and layer < top:  # as the next block's input, so that this block needn't run
            site, layer = "input", layer + 1
        return Change(site, layer, list(sources), scale=0.0, shift=clean)

    @cache
    def keep(site: Site, layer: int, positions: tuple[int, ...]) -> Change:
        places = list(pair.sources(positions))
        return Change(site, layer, places, scale=0.0, shift=_rows(pair.corrupted.values[site][layer], places))

    distinct: dict[tuple[Site, range, tuple[int, ...]], list[int]] = {}
    for column, cell in enumerate(cells):
        unread = cell.layers.start == top and set(prompt.answer).isdisjoint(pair.sources(cell.restored))
        if max(cell.restored, default=-1) >= untouched and not unread:
            distinct.setdefault((cell.site, cell.layers, cell.restored), []).append(column)
    for (site, layers, positions), columns in distinct.items():
        changes = [restore(site, layer, positions) for layer in layers]
        if hold:
            first = layers.stop if site in ("residual", hold) else layers.start
            changes += [keep(hold, layer, positions) for layer in range(first, top + 1)]
        yield columns, Variant(prompt, changes)


def _rows(states: Float[Tensor, "position unit"], positions: list[int]) -> Float[Tensor, "kept unit"]:
    """One position, the usual case, is a view that costs no copy."""
    return states[positions[0]] if len(positions) == 1 else torch.stack([states[p] for p in positions])
