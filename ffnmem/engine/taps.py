"""Make all of a pass's changes and reads at one site and layer, in a few tensor operations."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.packing import Layout
from ffnmem.engine.variants import Change, Cut, Read, Step
from ffnmem.model.experts import Routed
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site


@dataclass
class Tap:
    """The changes and reads at one place, each with its variant's number. A read also has its own."""

    stages: dict[int, list[tuple[int, Change]]] = field(default_factory=dict)
    reads: list[tuple[int, int, Read]] = field(default_factory=list)
    _routed: Routed | None = None

    def __call__(self, rows: Layout, in_place: bool, x: Tensor | Routed) -> Tensor | Routed:
        self._home = rows.device
        if isinstance(x, Routed):
            return self._on_routed(rows, x)
        flat = x.reshape(-1, x.shape[-1])
        if self.stages and not in_place:
            flat = flat.clone()
        self._act(rows, flat, lambda tokens: flat.detach().index_select(0, tokens))
        if self.reads and torch.is_grad_enabled():
            self.output = flat = flat if flat.requires_grad else flat.detach().requires_grad_()
        return flat.view(x.shape)

    def _on_routed(self, rows: Layout, routed: Routed) -> Routed:
        """A shift gives a neuron an activation even where its expert isn't chosen, so it needs a column."""
        shifted = [np.zeros(0, dtype=int)]
        for changes in self.stages.values():
            changes[:] = [(v, part) for v, change in changes for part in _sparse(change, routed.size)]
            shifted += [np.asarray(change.units) for _, change in changes if change.shift is not None]
        if self.stages:
            routed = routed.admit(_on(routed.x, np.unique(np.concatenate(shifted))))
        self._routed = routed
        self._act(rows, routed.x, routed.detach().dense)
        if self.reads and torch.is_grad_enabled():
            width = routed.ffn.all_values()[0].shape[1]
            self.output = routed.x.new_zeros(len(routed.x), width).requires_grad_()
            return routed.probed(self.output)
        return routed

    def _act(self, rows: Layout, flat: Float[Tensor, "token unit"], read: Callable[[Tensor], Tensor]) -> None:
        for stage in sorted({0, *self.stages}):
            if stage == 0 and self.reads:
                self._tokens = _on(flat, _tokens(rows, [(v, read) for v, _, read in self.reads]))
                self.values = self._per_read(read(self._tokens))
            changes = self.stages.get(stage, ())
            _change_whole(flat, rows, [(v, c) for v, c in changes if c.units is None])
            _change_units(flat, rows, [(v, c) for v, c in changes if c.units is not None], self._routed)

    def gradients(self, flat: Float[Tensor, "token unit"]) -> Sequence[Float[Tensor, "position unit"]]:
        """Each read's gradient, from that in `output`."""
        own = flat.index_select(0, self._tokens)
        if (routed := self._routed) is not None:
            own = F.pad(routed.ffn.slopes(own), (0, routed.size - routed.ffn.width))
        return self._per_read(own)

    def _per_read(self, own: Float[Tensor, "token unit"]) -> Sequence[Float[Tensor, "position unit"]]:
        return own.to(self._home, torch.float32).split([len(read.positions) for *_, read in self.reads])


class Taps:
    """All that a pass changes, reads and cuts, by layer."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.sites: dict[int, dict[Site, Tap]] = defaultdict(lambda: defaultdict(Tap))
        self.cuts: dict[int, list[tuple[int, Cut]]] = defaultdict(list)

    def add(self, variant: int, steps: Iterable[Step], reads: Sequence[Read] = ()) -> None:
        for step in steps:
            if isinstance(step, Cut):
                recurrent = self.model.network.recurrent
                if step.layer in recurrent or not recurrent:
                    self.model.require("cuts", "Blocking attention")
                self.cuts[step.layer].append((variant, step))
            elif len(step.positions):
                self.sites[step.layer][step.site].stages.setdefault(step.stage, []).append((variant, step))
        for place, read in enumerate(reads):
            self.sites[read.layer][read.site].reads.append((variant, place, read))

    def hooks(self, layer: int, rows: Layout) -> list[tuple[Site, int, Any]]:
        in_place = not torch.is_grad_enabled()
        taps = self.sites[layer].items()
        return [(site, layer, partial(tap, rows, in_place and site == "neurons")) for site, tap in taps]

    def mask(self, layer: int, rows: Layout, mask: Float[Tensor, "row head query key"]) -> Tensor:
        """Cuts go through the mask, because changing the attention pattern does nothing on BERT."""
        if not (cuts := self.cuts[layer]):
            return mask
        mask = mask.to(rows.device)
        tokens = rows.tensor(_tokens(rows, cuts))
        blocked = np.zeros((len(cuts), rows.spans.length.max()), dtype=bool)
        for number, (_, cut) in enumerate(cuts):
            blocked[number, [source for source in cut.sources if source < blocked.shape[1]]] = True
        sources = torch.as_tensor(blocked.repeat([len(c.positions) for _, c in cuts], 0), device=mask.device)
        # A sliding window's cache holds only the last keys.
        keys = rows.key_positions[tokens // rows.positions.shape[1], -mask.shape[-1] :]
        hidden = sources.gather(1, keys) & (keys != rows.positions.flatten()[tokens, None])
        token, key = hidden.nonzero(as_tuple=True)
        mask = mask.clone(memory_format=torch.contiguous_format)
        mask[tokens[token] // mask.shape[2], :, tokens[token] % mask.shape[2], key] = torch.finfo(
            mask.dtype
        ).min
        return mask


def _sparse(change: Change, size: int) -> list[Change]:
    """The change with a shift for no more units than it moves. Another prompt's are mostly zero too."""
    if change.shift is None:
        return [change]
    units = np.arange(size) if change.units is None else np.asarray(change.units)
    shift = change.shift.expand(len(change.positions), len(units))
    moves = shift.any(0).cpu().numpy()
    shifting = replace(change, units=units[moves], shift=shift[:, torch.from_numpy(moves)])
    if change.units is None:
        return [replace(change, shift=None), replace(shifting, scale=1.0)]
    return [replace(change, units=units[~moves], shift=None), shifting]


def _on(like: Tensor, indices: np.ndarray) -> Tensor:
    return torch.as_tensor(indices, dtype=torch.long, device=like.device)


def _tokens(rows: Layout, requests: Sequence[tuple[int, Change | Read | Cut]]) -> np.ndarray:
    variants = np.repeat([v for v, _ in requests], [len(request.positions) for _, request in requests])
    return rows.tokens(
        variants, np.array([p for _, request in requests for p in request.positions], dtype=int)
    )


def _change_whole(flat: Float[Tensor, "token unit"], rows: Layout, changes: list[tuple[int, Change]]) -> None:
    if changes:
        shapes = [(len(change.positions), flat.shape[1]) for _, change in changes]
        _rewrite(flat, (_on(flat, _tokens(rows, changes)),), [change for _, change in changes], shapes)


def _change_units(
    flat: Float[Tensor, "token unit"], rows: Layout, changes: list[tuple[int, Change]], routed: Routed | None
) -> None:
    if changes:
        chosen = [change.units for _, change in changes if change.units is not None]
        shapes = [(len(c.positions), len(units)) for (_, c), units in zip(changes, chosen, strict=True)]
        per_token = [units for (count, _), units in zip(shapes, chosen, strict=True) for _ in range(count)]
        tokens = _tokens(rows, changes).repeat([len(units) for units in per_token])
        index = _on(flat, tokens), _on(flat, np.concatenate(per_token))
        index = index if routed is None else (index[0], routed.columns(*index))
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
