"""One pass: many variants through the blocks together, each joining at its own layer."""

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
from ffnmem.engine.variants import Outcome, Variant, in_force, within
from ffnmem.model.experts import Routed
from ffnmem.model.kernels import project_some
from ffnmem.model.language_model import Model
from ffnmem.model.network import Call, Site
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import Hook, overriding


@dataclass(frozen=True, slots=True)
class Branch:
    """A variant of the batch's prompt number `prompt`, equal to it below `layer` and before `start`."""

    variant: Variant
    prompt: int
    layer: int
    start: int
    outcome: Outcome

    @property
    def width(self) -> int:
        return len(self.variant.prompt) - self.start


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


class Pass:
    """Runs branches off `trunk`. Without one they run from their embeddings, and may `fill` one."""

    def __init__(
        self, model: Model, branches: Sequence[Branch], trunk: Trunk | None = None, fill: Trunk | None = None
    ) -> None:
        self.model, self.trunk, self.fill = model, trunk, fill
        self.branches = sorted(branches, key=lambda branch: branch.layer)
        self.variants = [branch.variant for branch in self.branches]
        prompt, start, length = np.array(
            [(b.prompt, b.start, len(b.variant.prompt)) for b in self.branches]
        ).T
        self.spans = Spans(prompt, start, length, int((length - start).max()))
        self.taps = Taps(model)
        for number, branch in enumerate(self.branches):
            variant = branch.variant
            self.taps.add(number, (*variant.changes, *variant.cuts), variant.reads)
            if model.in_force:  # What they do below and before the branch is in the trunk already.
                steps = (step for step in in_force(model, variant.prompt) if step.layer >= branch.layer)
                self.taps.add(number, within(steps, branch.start, len(variant.prompt)))
        self._answers = (
            np.repeat(np.arange(len(self.variants)), [len(v.prompt.answer) for v in self.variants]),
            np.array([position for v in self.variants for position in v.prompt.answer], dtype=int),
        )

    def forward(self, *, watch: Sequence[tuple[Site, int, Hook]] = ()) -> Float[Tensor, "answer model"]:
        """The last residual stream at the answers. The hooks in `watch` see every token, after any change."""
        prompts, device = [variant.prompt for variant in self.variants], self.model.device
        state, calls = embed(self.model, [max(prompts, key=len)] if self.trunk else prompts)
        live = np.searchsorted([b.layer for b in self.branches], np.arange(self.model.n_layers), side="right")
        count = 0
        for layer in range(self.branches[0].layer, self.model.n_layers):
            if live[layer] > count:
                joining = np.arange(count, live[layer])
                rows = Rows(self.spans, live[layer], device)
                if self.trunk:
                    where = (
                        rows.tensor(self.spans.prompt[joining]),
                        rows.tensor(self.spans.positions(joining)),
                    )
                    inputs = self.trunk.inputs(layer, *where)
                    state = torch.cat([state, inputs]) if count else inputs
                count = live[layer]
            if self.fill:
                self.fill.store("input", layer, rows.prompt, state)
            state = rows.unpack(self._block(layer, rows, rows.pack(state), calls[layer], watch))
        variants, positions = self._answers
        return state[rows.tensor(variants), rows.tensor(positions - self.spans.start[variants])]

    def _block(
        self, layer: int, rows: Rows, hidden: Tensor, plain: Call, watch: Sequence[tuple[Site, int, Hook]]
    ) -> Tensor:
        network = self.model.network
        call = rows.call(plain, hidden.dtype, causal=not network.masked)
        call["attention_mask"] = self.taps.mask(layer, rows, call["attention_mask"])
        if layer in network.recurrent:  # It runs from left to right, so the padding affects no real token.
            call["attention_mask"] = None
        if self.fill and self.model.shares_prefix:
            call[network.cache_argument] = PrefixCache(self.fill, layer, rows, filling=True)
        elif self.trunk and rows.prefix:
            call[network.cache_argument] = PrefixCache(self.trunk, layer, rows, filling=False)
        hooks = [
            *self.taps.hooks(layer, rows),
            *((site, n, partial(_watched, hook, rows.device)) for site, n, hook in watch if n == layer),
        ]
        last = not watch and layer == self.model.n_layers - 1
        with network.hooks(hooks), overriding(self._only_needed_tokens(layer, rows) if last else ()):
            return network.block(layer, hidden, call)

    def _only_needed_tokens(self, layer: int, rows: Rows) -> list[Any]:
        """After the last attention, only the tokens that are read or that predict the answer matter."""
        needed = [rows.tokens(*self._answers)]
        for tap in self.taps.sites[layer].values():
            needed += [rows.tokens(v, np.array(read.positions, dtype=int)) for v, _, read in tap.reads]
        tokens = rows.tensor(np.unique(np.concatenate(needed)))
        modules = (
            self.model.network.after_attention(layer) if 2 * len(tokens) < rows.positions.numel() else []
        )
        return [(module, partial(project_some, module, tokens)) for module in modules]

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
