"""Make all of a pass's changes and reads at one site and layer, in a few tensor operations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.packing import Rows
from ffnmem.engine.variants import Change, Cut, Read


@dataclass
class Tap:
    """The changes and reads at one place, each with its variant's number. A read also has its own."""

    changes: list[tuple[int, Change]] = field(default_factory=list)
    reads: list[tuple[int, int, Read]] = field(default_factory=list)

    def __call__(self, rows: Rows, in_place: bool, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        if self.reads:
            self._tokens = rows.tensor(_tokens(rows, [(v, read) for v, _, read in self.reads]))
            self.values = self.per_read(flat.detach())
        if self.changes:
            flat = flat if in_place else flat.clone()
            _change_whole(flat, rows, [(v, c) for v, c in self.changes if c.units is None])
            _change_units(flat, rows, [(v, c) for v, c in self.changes if c.units is not None])
        if self.reads and torch.is_grad_enabled():
            self.output = flat = flat if flat.requires_grad else flat.detach().requires_grad_()
        return flat.view(x.shape)

    def per_read(self, flat: Float[Tensor, "token unit"]) -> Sequence[Float[Tensor, "position unit"]]:
        return (
            flat.index_select(0, self._tokens).float().split([len(read.positions) for *_, read in self.reads])
        )


def cut_attention(
    mask: Float[Tensor, "row 1 query key"], rows: Rows, cuts: Sequence[tuple[int, Cut]]
) -> Float[Tensor, "row 1 query key"]:
    """Cuts go through the mask, because changing the attention pattern does nothing on BERT."""
    tokens = rows.tensor(_tokens(rows, cuts))
    blocked = np.zeros((len(cuts), rows.spans.length.max()), dtype=bool)
    for number, (_, cut) in enumerate(cuts):
        blocked[number, list(cut.sources)] = True
    sources = torch.as_tensor(blocked.repeat([len(cut.positions) for _, cut in cuts], 0), device=mask.device)
    keys = rows.key_positions[tokens // rows.positions.shape[1]]
    hidden = sources.gather(1, keys) & (keys != rows.positions.flatten()[tokens, None])
    token, key = hidden.nonzero(as_tuple=True)
    mask = mask.clone()
    mask.view(-1, mask.shape[-1])[tokens[token], key] = torch.finfo(mask.dtype).min
    return mask


def _tokens(rows: Rows, requests: Sequence[tuple[int, Change | Read | Cut]]) -> np.ndarray:
    variants = np.repeat([v for v, _ in requests], [len(request.positions) for _, request in requests])
    return rows.tokens(
        variants, np.array([p for _, request in requests for p in request.positions], dtype=int)
    )


def _change_whole(flat: Float[Tensor, "token unit"], rows: Rows, changes: list[tuple[int, Change]]) -> None:
    if changes:
        shapes = [(len(change.positions), flat.shape[1]) for _, change in changes]
        _rewrite(flat, (rows.tensor(_tokens(rows, changes)),), [change for _, change in changes], shapes)


def _change_units(flat: Float[Tensor, "token unit"], rows: Rows, changes: list[tuple[int, Change]]) -> None:
    if changes:
        chosen = [change.units for _, change in changes if change.units is not None]
        shapes = [(len(c.positions), len(units)) for (_, c), units in zip(changes, chosen, strict=True)]
        per_token = [units for (count, _), units in zip(shapes, chosen, strict=True) for _ in range(count)]
        tokens = _tokens(rows, changes).repeat([len(units) for units in per_token])
        index = rows.tensor(tokens), rows.tensor(np.concatenate(per_token))
        _rewrite(flat, index, [change for _, change in changes], shapes)


def _rewrite(
    flat: Tensor, index: tuple[Tensor, ...], changes: list[Change], shapes: list[tuple[int, int]]
) -> None:
    old = flat[index]

    def spread(parts: list[float | Tensor]) -> Tensor:
        if not any(isinstance(part, Tensor) for part in parts):
            repeats = [count * units if old.ndim == 1 else count for count, units in shapes]
            column = torch.from_numpy(np.repeat(np.array(parts, dtype=np.float32), repeats)).to(old.device)
            return column if old.ndim == 1 else column[:, None]
        tensors = [torch.as_tensor(part, dtype=torch.float32, device=old.device).detach() for part in parts]
        return torch.cat(
            [t.expand(shape).flatten() for t, shape in zip(tensors, shapes, strict=True)]
        ).view_as(old)

    new = old * spread([change.scale for change in changes])
    if any(change.shift is not None for change in changes):
        new = new + spread([0.0 if change.shift is None else change.shift for change in changes])
    flat[index] = new.to(flat.dtype)
