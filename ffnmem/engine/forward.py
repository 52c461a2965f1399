"""One batched forward pass over many variants, each of which joins the pass at its own starting layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.kv_cache import PrefixCache, Trunk
from ffnmem.engine.packing import Rows, Spans
from ffnmem.engine.taps import Tap, Taps
from ffnmem.engine.uploads import Upload, Uploads
from ffnmem.engine.variants import Outcome, Variant, in_force, within
from ffnmem.model.experts import Routed
from ffnmem.model.kernels import project_some
from ffnmem.model.language_model import Model
from ffnmem.model.network import Call, Site
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import Hook, overriding

# Prompts are embedded whole, this many tokens at a time, where a pass needs only their ends.
_EMBEDDED_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Branch:
    """A variant, with the layer and the position from which it has to be computed.

    Below `layer` and before the position `start`, its states equal those of the trunk's prompt number
    `prompt`, so they are taken from the trunk. Given a `stop`, only the positions before `stop` are computed,
    and no answer is scored.
    """

    variant: Variant
    prompt: int
    layer: int
    start: int
    outcome: Outcome
    stop: int | None = None

    @property
    def width(self) -> int:
        return (self.stop or len(self.variant.prompt)) - self.start

    @property
    def answer(self) -> Sequence[int]:
        return () if self.stop else self.variant.prompt.answer


def embed(model: Model, prompts: Sequence[Passage]) -> tuple[Float[Tensor, "row position model"], list[Call]]:
    """Padding goes on the right, where it shifts no position."""
    width = max(map(len, prompts))
    ids = torch.tensor([p.ids + p.ids[-1:] * (width - len(p)) for p in prompts], device=model.device)
    noise = None
    if any(prompt.noise is not None for prompt in prompts):
        size = model.network.hf.get_input_embeddings().weight.shape[1]
        noise = torch.zeros(*ids.shape, size, dtype=model.arithmetic, device=model.device)
        for row, prompt in enumerate(prompts):
            if prompt.noise is not None:
                noise[row, : len(prompt)] = prompt.noise
    return model.network.embed(ids, noise)


def _watched(hook: Hook, device: torch.device, x: Tensor | Routed) -> Any:
    """The hook sees a dense tensor on the model's first device."""
    if isinstance(x, Routed):
        return x.through(partial(_watched, hook, device))
    return None if (changed := hook(x.to(device))) is None else changed.to(x.device)


@dataclass(frozen=True)
class _Layer:
    """What a pass does in one layer.

    If branches start at this layer, `joining` holds the trunk's slots for their inputs, and the rows are laid
    out anew. `sources` then gives, for each token of the new rows, its index in the concatenation of the old
    rows' tokens and the joining tokens. `needed` lists the only tokens that the last layer has to finish.
    """

    layer: int
    rows: Rows
    joining: Upload | None
    sources: Upload | None
    hooks: list[tuple[Site, int, Any]]
    masker: Callable[[Tensor], Tensor]
    needed: Upload | None


class Pass:
    """One forward pass over some branches.

    A branch starts from the block inputs cached in `trunk` if there are any, and otherwise from its
    embeddings. With `fill`, the pass stores what it computes in the trunk.
    """

    def __init__(
        self, model: Model, branches: Sequence[Branch], trunk: Trunk | None = None, *, fill: bool = False
    ) -> None:
        self.model, self.trunk, self.fill = model, trunk, fill
        self.branches = sorted(branches, key=lambda branch: branch.layer)
        prompt, start, width = np.array([(b.prompt, b.start, b.width) for b in self.branches]).T
        self._slots = trunk.slots[prompt] if trunk else np.zeros((len(prompt), 0), dtype=int)
        prefix = np.where(np.arange(start.max()) < start[:, None], self._slots[:, : start.max()], -1)
        self.spans, self.taps, self.uploads = Spans(start, width, prefix), Taps(model), Uploads(model.device)
        for number, branch in enumerate(self.branches):
            variant = branch.variant
            self.taps.add(number, (*variant.changes, *variant.cuts), variant.reads)
            if model.in_force:  # The trunk already reflects these below and before the branch.
                steps = (step for step in in_force(model, variant.prompt) if step.layer >= branch.layer)
                self.taps.add(number, within(steps, branch.start, branch.start + branch.width))
        self._answers = (
            np.repeat(np.arange(len(self.branches)), [len(branch.answer) for branch in self.branches]),
            np.array([position for branch in self.branches for position in branch.answer], dtype=int),
        )

    def forward(self, *, watch: Sequence[tuple[Site, int, Hook]] = ()) -> Float[Tensor, "answer model"]:
        """The last residual stream at the answers.

        The hooks in `watch` see every token after any change, with one variant a row.
        """
        # All the indices are worked out before any is used, so that they go to the device together.
        layers = self._plan(watch)
        answers = self.uploads.add(layers[-1].rows.tokens(*self._answers))
        filled = None
        if self.fill:
            slots = self._slots[self.spans.tokens(range(len(self.branches)))]
            filled = self.uploads.add(layers[0].rows.real), self.uploads.add(slots)
        state, calls = self._embedded()
        for own in layers:
            if own.joining and self.trunk:
                state = torch.cat([state.flatten(0, -2), self.trunk.fetch("input", own.layer, own.joining())])
            if own.sources:
                state = state.index_select(0, own.sources().flatten()).unflatten(0, own.rows.shape)
            state = self._block(own, state, calls[own.layer], filled and (filled[0](), filled[1]()))
        return state.flatten(0, 1).index_select(0, answers())

    @property
    def _resumes(self) -> bool:
        return self.trunk is not None and self.trunk.with_inputs and not self.fill

    def _plan(self, watch: Sequence[tuple[Site, int, Hook]]) -> list[_Layer]:
        depth, device, layers = self.model.n_layers, self.model.device, []
        live = np.searchsorted([branch.layer for branch in self.branches], np.arange(depth), side="right")
        count, held, size = 0, np.zeros(0, dtype=int), 0
        for layer in range(self.branches[0].layer, depth):
            joining = sources = None
            if live[layer] > count:
                new = self.spans.tokens(range(count, live[layer]))
                rows = Rows(
                    self.spans, live[layer], self.uploads, packed=self.model.shares_rows and not watch
                )
                joining = self.uploads.add(self._slots[new]) if self._resumes else None
                sources = self.uploads.add(rows.placed(np.r_[held, size + np.arange(len(new[0]))]))
                count, held, size = live[layer], rows.real, rows.shape[0] * rows.shape[1]
            hooks = self.taps.hooks(layer, rows)
            hooks += [(site, n, partial(_watched, hook, device)) for site, n, hook in watch if n == layer]
            needed = self._needed_tokens(layer, rows) if layer == depth - 1 and not watch else None
            layers.append(_Layer(layer, rows, joining, sources, hooks, self.taps.masker(layer, rows), needed))
        return layers

    def _embedded(self) -> tuple[Float[Tensor, "token model"], list[Call]]:
        """The tokens that come from the embedding and not from the trunk, and the blocks' other arguments."""
        prompts = [branch.variant.prompt for branch in self.branches]
        longest, parts = max(prompts, key=len), []
        if self._resumes:
            state, calls = embed(self.model, [longest])
            return state[0, :0], calls
        together = max(1, _EMBEDDED_TOKENS // len(longest)) if self.spans.start.any() else len(prompts)
        for first in range(0, len(prompts), together):
            some = prompts[first : first + together]
            variants, positions = self.spans.tokens(range(first, first + len(some)))
            tokens = self.uploads.add((variants - first) * max(map(len, some)) + positions)
            state, calls = embed(self.model, some)
            parts.append(state.flatten(0, 1).index_select(0, tokens()))
        return torch.cat(parts), calls if len(parts) == 1 else embed(self.model, [longest])[1]

    def _block(
        self, own: _Layer, hidden: Tensor, plain: Call, filled: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        network, layer = self.model.network, own.layer
        call = own.rows.call(plain, hidden.dtype, causal=not network.masked)
        call["attention_mask"] = own.masker(call["attention_mask"])
        if layer in network.recurrent:  # It runs from left to right, so the padding affects no real token.
            call["attention_mask"] = None
        if self.trunk and filled and self.trunk.with_inputs:
            self.trunk.store("input", layer, filled[1], hidden.flatten(0, 1).index_select(0, filled[0]))
        if self.trunk and self.model.shares_prefix and (filled or own.rows.prefix):
            call[network.cache_argument] = PrefixCache(self.trunk, layer, own.rows, filled)
        needed = own.needed
        skipping = (
            [(m, partial(project_some, m, needed())) for m in network.after_attention(layer)]
            if needed
            else []
        )
        with network.hooks(own.hooks), overriding(skipping):
            return network.block(layer, hidden, call)

    def _needed_tokens(self, layer: int, rows: Rows) -> Upload | None:
        """After the last attention, only the tokens that are read or that predict the answer matter."""
        needed = [rows.tokens(*self._answers)]
        for tap in self.taps.sites[layer].values():
            needed += [rows.tokens(v, np.array(read.positions, dtype=int)) for v, _, read in tap.reads]
        tokens = np.unique(np.concatenate(needed))
        return self.uploads.add(tokens) if 2 * len(tokens) < rows.shape[0] * rows.shape[1] else None

    def hand_out_values(self) -> None:
        self._hand_out("values", lambda tap: tap.values)

    def backward(
        self, hidden: Float[Tensor, "answer model"], gradient: Float[Tensor, "answer model"]
    ) -> None:
        """Carry a gradient at the answers back to every read."""
        taps = self.reading()
        outputs = [tap.output for tap in taps]
        gradients = torch.autograd.grad(hidden, outputs, gradient, materialize_grads=True)
        by_tap = dict(zip(map(id, taps), gradients, strict=True))
        self._hand_out("gradients", lambda tap: tap.gradients(by_tap[id(tap)]))

    def reading(self) -> list[Tap]:
        return [tap for sites in self.taps.sites.values() for tap in sites.values() if tap.reads]

    def _hand_out(self, name: str, tensors_of: Callable[[Tap], Sequence[Tensor]]) -> None:
        found = {
            (number, place): tensor
            for tap in self.reading()
            for (number, place, _), tensor in zip(tap.reads, tensors_of(tap), strict=True)
        }
        for number, branch in enumerate(self.branches):
            setattr(
                branch.outcome, name, [found[number, place] for place in range(len(branch.variant.reads))]
            )
