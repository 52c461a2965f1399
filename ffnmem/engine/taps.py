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
from ffnmem.engine.uploads import Upload
from ffnmem.engine.variants import Change, Cut, Read, Step
from ffnmem.model.experts import Routed
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site


@dataclass
class Tap:
    """All the changes and reads at one site of one layer, which a single hook carries out.

    `stages` maps a stage to its (variant index, change) pairs. `reads` holds (variant index, index among that
    variant's reads, read).
    """

    stages: dict[int, list[tuple[int, Change]]] = field(default_factory=dict)
    reads: list[tuple[int, int, Read]] = field(default_factory=list)
    _routed: Routed | None = None

    def hook(self, rows: Layout, *, in_place: bool, routed: bool) -> Callable[[Any], Any]:
        """The hook that makes the changes and reads. With `routed`, it takes a mixture's `Routed` object."""
        self._home = rows.uploads.device
        self._read = rows.uploads.add(_tokens(rows, [(v, read) for v, _, read in self.reads]))
        if routed:
            return partial(self._on_routed, rows)
        return partial(self._on_dense, self._rewrites(rows), in_place)

    def _rewrites(self, rows: Layout) -> dict[int, list["_Rewrite"]]:
        return {
            stage: [
                _Rewrite(rows, own)
                for whole in (True, False)
                if (own := [(v, change) for v, change in changes if (change.units is None) == whole])
            ]
            for stage, changes in self.stages.items()
        }

    def _on_dense(self, rewrites: dict[int, list["_Rewrite"]], in_place: bool, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        if self.stages and not in_place:
            flat = flat.clone()
        self._act(rewrites, flat, lambda tokens: flat.detach().index_select(0, tokens))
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
            routed = routed.admit(rows.uploads.add(np.unique(np.concatenate(shifted)))().to(routed.x.device))
        self._routed = routed
        self._act(self._rewrites(rows), routed.x, routed.detach().dense)
        if self.reads and torch.is_grad_enabled():
            width = routed.ffn.all_values()[0].shape[1]
            self.output = routed.x.new_zeros(len(routed.x), width).requires_grad_()
            return routed.probed(self.output)
        return routed

    def _act(
        self,
        rewrites: dict[int, list["_Rewrite"]],
        flat: Float[Tensor, "token unit"],
        read: Callable[[Tensor], Tensor],
    ) -> None:
        for stage in sorted({0, *rewrites}):
            if stage == 0 and self.reads:
                self._tokens = self._read().to(flat.device)
                self.values = self._per_read(read(self._tokens))
            for rewrite in rewrites.get(stage, ()):
                rewrite.make(flat, self._routed)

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
        in_place, routed = not torch.is_grad_enabled(), layer in self.model.network.mixtures
        return [
            (
                site,
                layer,
                tap.hook(rows, in_place=in_place and site == "neurons", routed=routed and site == "neurons"),
            )
            for site, tap in self.sites[layer].items()
        ]

    def masker(self, layer: int, rows: Layout) -> Callable[[Float[Tensor, "row head query key"]], Tensor]:
        """The function that puts a layer's cuts in its mask. BERT ignores a change to its pattern."""
        if not (cuts := self.cuts[layer]):
            return lambda mask: mask
        # The last column is never set, and stands for all later positions.
        blocked = np.zeros((len(cuts), 2 + max(max(cut.sources, default=0) for _, cut in cuts)), dtype=int)
        for number, (_, cut) in enumerate(cuts):
            blocked[number, list(cut.sources)] = 1
        sources = rows.uploads.add(blocked.repeat([len(cut.positions) for _, cut in cuts], 0))
        return partial(_cut_mask, rows, rows.uploads.add(_tokens(rows, cuts)), sources)


def _cut_mask(
    rows: Layout, readers: Upload, sources: Upload, mask: Float[Tensor, "row head query key"]
) -> Tensor:
    tokens, positions = readers(), rows.positions()
    # A sliding window's cache holds only the last keys.
    keys = rows.key_positions()[tokens // positions.shape[1], -mask.shape[-1] :]
    cut = sources().gather(1, keys.clamp(max=sources().shape[1] - 1)) * (
        keys != positions.flatten()[tokens, None]
    )
    hidden = cut.new_zeros(positions.numel(), keys.shape[1]).index_add_(0, tokens, cut) > 0
    return mask.to(tokens.device).masked_fill(
        hidden.view(len(positions), 1, -1, keys.shape[1]), torch.finfo(mask.dtype).min
    )


def _sparse(change: Change, size: int) -> list[Change]:
    """Split a change so that only the units with a non-zero shift have a shift.

    In a mixture, each shifted neuron needs a column of its own. A shift that comes from another prompt's
    activations is zero for most neurons, so this saves most of the columns.
    """
    if change.shift is None:
        return [change]
    units = np.arange(size) if change.units is None else np.asarray(change.units)
    shift = change.shift.expand(len(change.positions), len(units))
    moves = shift.any(0).cpu().numpy()
    shifting = replace(change, units=units[moves], shift=shift[:, torch.from_numpy(moves)])
    if change.units is None:
        return [replace(change, shift=None), replace(shifting, scale=1.0)]
    return [replace(change, units=units[~moves], shift=None), shifting]


def _tokens(rows: Layout, requests: Sequence[tuple[int, Change | Read | Cut]]) -> np.ndarray:
    variants = np.array([v for v, request in requests for _ in request.positions], dtype=int)
    return rows.tokens(
        variants, np.array([p for _, request in requests for p in request.positions], dtype=int)
    )


class _Rewrite:
    """Changes that are made together. Either all of them name their units, or none does."""

    def __init__(self, rows: Layout, changes: list[tuple[int, Change]]) -> None:
        self.changes, tokens = [change for _, change in changes], _tokens(rows, changes)
        chosen = [c.units for c in self.changes if c.units is not None for _ in c.positions]
        self.units = None
        if self.changes[0].units is not None:
            tokens = tokens.repeat([len(units) for units in chosen])
            self.units = rows.uploads.add(np.concatenate([np.zeros(0, dtype=int), *chosen]))
        self.tokens = rows.uploads.add(tokens)
        sizes = [len(c.positions) * (1 if c.units is None else len(c.units)) for c in self.changes]
        self.scales = rows.uploads.add(
            np.repeat([change.scale for change in self.changes], sizes), np.float32
        )

    def make(self, flat: Float[Tensor, "token unit"], routed: Routed | None) -> None:
        index: tuple[Tensor, ...] = (self.tokens().to(flat.device),)
        scales = self.scales().to(flat.device)
        if self.units:
            units = self.units().to(flat.device)
            index += (units if routed is None else routed.columns(index[0], units),)
        new = flat[index] * (scales if self.units else scales[:, None])
        if any(change.shift is not None for change in self.changes):
            nothing = scales.new_zeros(())
            shifts = [
                (nothing if c.shift is None else c.shift.detach().to(nothing))
                .expand(len(c.positions), flat.shape[1] if c.units is None else len(c.units))
                .flatten()
                for c in self.changes
            ]
            new = new + torch.cat(shifts).view_as(new)
        flat[index] = new.to(flat.dtype)
