"""A bridged transformer cut into embedding, blocks and head, with its hook points by name."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from ffnmem.model.kernels import fast_forwards, is_projection
from ffnmem.model.scope import Hook, ScopedWeights, current, hooking, overriding

Site = Literal[
    "input", "channels", "attention", "middle", "ffn_input", "up", "gate", "neurons", "ffn", "residual"
]
Call = dict[str, Any]

# The shorter names, such as mlp.hook_out, are other tensors on BERT, BLOOM and Gemma 2.
_HOOK_POINTS = {
    "input": "hook_in",  # the residual stream before the block
    "channels": "attn.o.hook_in",  # the heads' outputs, side by side
    "attention": "attn.o.hook_out",
    "ffn_input": "mlp.in.hook_in",
    "up": "mlp.in.hook_out",
    "gate": "mlp.gate.hook_out",
    "neurons": "mlp.out.hook_in",
    "ffn": "mlp.out.hook_out",
    "residual": "hook_out",  # the residual stream after the block
}


class _Embedded(Exception):
    """Ends a forward pass once the last block has been called."""


class Network:
    """Runs the parts of a model one at a time, through the model's own code, whatever its architecture."""

    def __init__(self, bridge: Any, *, masked: bool) -> None:
        self.bridge = bridge
        self.masked = masked
        self.blocks = list(bridge.blocks)
        self.hf = bridge.original_model
        self._modules = list(nn.Module.modules(self.hf))
        self._fast = list(fast_forwards(self._modules))
        for module in self._modules:
            vars(module)["_parameters"] = ScopedWeights(module._parameters)

        block = self.blocks[0]
        if not all({"attn", "mlp"} <= each.submodules.keys() for each in self.blocks):
            raise ValueError(f"not every block of {self.hf.config.model_type} has attention and an FFN.")
        self.argument_names = list(inspect.signature(block.original_component.forward).parameters)
        self.cache_argument = "layer_past" if "layer_past" in self.argument_names else "past_key_values"
        self.gated = "gate" in block.mlp.submodules
        self.parallel = "hook_resid_mid" not in block.hook_aliases
        # BERT normalises the stream after each sub-layer, so the stream is what its FFN reads.
        middle = "mlp.in.hook_in" if masked else block.hook_aliases.get("hook_resid_mid")
        self._hook_points = {**_HOOK_POINTS, "middle": middle}
        self._returns_tuple = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Use the fast kernels, with no gradients and no dropout."""
        with ExitStack() as stack:
            if self._fast[0][0] not in current().forwards:
                stack.enter_context(overriding(self._fast))
                stack.enter_context(torch.no_grad())
                for module in filter(attrgetter("training"), self._modules):
                    stack.callback(setattr, module, "training", True)
                    module.training = False
            yield

    def hooks(self, hooks: Iterable[tuple[Site, int, Hook]]) -> Any:
        """A context in which each site's tensor, in the given layer, passes through its function."""
        return hooking((attrgetter(self._hook_points[s])(self.blocks[n]), hook) for s, n, hook in hooks)

    @property
    def hooked(self) -> bool:
        """Whether the user has hooks of their own on the model. Its libraries have a few as well."""
        hooks: list[Any] = []
        for module in nn.Module.modules(self.hf):
            hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            if isinstance(module, HookPoint):
                hooks += [handle.user_hook for handle in (*module.fwd_hooks, *module.bwd_hooks)]
        libraries = ("transformers.", "transformer_lens.", "accelerate.", "ffnmem.")
        return not all(str(getattr(hook, "__module__", "")).startswith(libraries) for hook in hooks)

    def projection(self, layer: int, name: str) -> Any:
        """The model's own module for `mlp.in`, `mlp.gate`, `mlp.out` or `attn.o`."""
        return attrgetter(name)(self.blocks[layer]).original_component

    def after_attention(self, layer: int) -> list[nn.Module]:
        """The block's projections that no other position depends on."""
        names = ["attn.o", "mlp.in", "mlp.out", *(["mlp.gate"] if self.gated else [])]
        return list(filter(is_projection, (self.projection(layer, name) for name in names)))

    def embed(
        self, ids: Int[Tensor, "row position"], noise: Float[Tensor, "row position model"] | None = None
    ) -> tuple[Float[Tensor, "row position model"], list[Call]]:
        """The first block's input, and the other arguments that the model gives to each block."""
        calls: list[Call] = []

        def note(*args: Any, **kwargs: Any) -> Any:
            calls.append({**dict(zip(self.argument_names, args, strict=False)), **kwargs})
            if len(calls) == len(self.blocks):
                raise _Embedded
            return self._as_block_output(calls[0][self.argument_names[0]])

        noisy = hooking([] if noise is None else [(self.bridge.embed.hook_out, noise.add)])
        with overriding((block, note) for block in self.blocks), noisy, torch.no_grad(), suppress(_Embedded):
            self.hf(input_ids=ids, use_cache=False)
        return [call.pop(self.argument_names[0]) for call in calls][0], calls  # noqa: RUF015

    def block(self, layer: int, hidden: Float[Tensor, "row token model"], call: Call) -> Tensor:
        output = self.blocks[layer](hidden, **call)
        return output[0] if isinstance(output, tuple) else output

    def head(self, hidden: Float[Tensor, "token model"]) -> Float[Tensor, "token vocabulary"]:
        """Logits for states of the residual stream: all that the model does after its last block."""
        output = self._as_block_output(hidden[:, None])
        ids = torch.zeros(len(hidden), 1, dtype=torch.long, device=hidden.device)
        skipped = overriding((block, partial(_constant, output)) for block in self.blocks)
        with self.running(), skipped, torch.set_grad_enabled(hidden.requires_grad):
            return self.hf(input_ids=ids, use_cache=False).logits.squeeze(1)

    def whole(self, ids: Int[Tensor, "row position"]) -> Float[Tensor, "row position vocabulary"]:
        """One ordinary forward pass, which also shows what this model's blocks return."""

        def note(output: Any) -> None:
            self._returns_tuple = isinstance(output, tuple)

        with self.running(), hooking([(self.blocks[0], note)]):
            return self.hf(input_ids=ids, use_cache=False).logits

    def _as_block_output(self, hidden: Tensor) -> Any:
        return (hidden, None) if self._returns_tuple else hidden


def _constant(value: Any, *_args: Any, **_kwargs: Any) -> Any:
    return value
