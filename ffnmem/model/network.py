"""A transformer cut into embedding, blocks and head, with its hook points by name.

The bridge is TransformerLens's `TransformerBridge`, which wraps a `transformers` model and adds hook points.
A site is one of the tensors in each layer that can be read or changed.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from ffnmem.model.experts import Mixture
from ffnmem.model.ffn import FFN, is_norm, unwrapped
from ffnmem.model.kernels import fast_forwards, is_projection, matrix
from ffnmem.model.scope import Hook, current, hooking, overriding, scope_weights, scoped

Site = Literal[
    "input",
    "channels",
    "attention",
    "middle",
    "ffn_input",
    "routing",
    "up",
    "gate",
    "neurons",
    "ffn",
    "residual",
]
# The sites that users can name. A mixture's routing is read by `experts`, and held by `HoldRouting`.
PUBLIC_SITES = [site for site in get_args(Site) if site != "routing"]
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


@dataclass(frozen=True)
class Wiring:
    """How an FFN's output joins the stream: stream + `scale` · `norm`(output), or norm(stream + output).

    The second is `post_norm`, as in BERT. With `more`, the block goes on to change that sum, as Gemma 4 does.
    """

    norm: nn.Module | None = None
    scale: float = 1.0
    post_norm: bool = False
    more: bool = False


class Network:
    """Runs the parts of a model one at a time, through the model's own code, whatever its architecture.

    The self-check fills in each layer's `wiring`.
    """

    def __init__(self, bridge: Any, *, masked: bool) -> None:
        self.bridge = bridge
        self.masked = masked
        self.blocks = list(bridge.blocks)
        self.hf = bridge.original_model
        self.embedding = bridge.embed.original_component
        self._modules = list(nn.Module.modules(self.hf))
        self._fast = list(fast_forwards(self._modules))
        scope_weights(self._modules)

        if not all(
            "mlp" in b.submodules and b.submodules.keys() & {"attn", "linear_attn"} for b in self.blocks
        ):
            raise ValueError(f"not every block of {self.hf.config.model_type} has attention and an FFN.")
        block = self.blocks[0]
        self.argument_names = list(inspect.signature(block.original_component.forward).parameters)
        self.cache_argument = "layer_past" if "layer_past" in self.argument_names else "past_key_values"
        self.parallel = "hook_resid_mid" not in block.hook_aliases
        self.wiring = [Wiring()] * len(self.blocks)
        self._returns_tuple = False
        self._points: dict[tuple[str, int], nn.Module] = {}
        self._find_neurons()
        self._find_heads()

    def _find_neurons(self) -> None:
        self.ffns = [FFN(block.mlp) for block in self.blocks]
        self.n_neurons = max(ffn.width for ffn in self.ffns)
        self.n_experts = max(ffn.n_experts for ffn in self.ffns)
        self.mixtures = {
            layer: Mixture(ffn, self.n_neurons, self.n_experts)
            for layer, ffn in enumerate(self.ffns)
            if self.n_experts or ffn.width < self.n_neurons
        }
        for layer, mixture in self.mixtures.items():
            self._fast.append((mixture.ffn.module, mixture))
            self._points |= {(site, layer): point for site, point in mixture.points.items()}
        first = self.ffns[0].experts
        self.gated = (
            first.has_gate if first else bool({"gate", "dense_gate"} & self.blocks[0].mlp.submodules.keys())
        )

    def _find_heads(self) -> None:
        """The bridge has no hook points around the output projection of linear attention."""
        self.recurrent = {n for n, block in enumerate(self.blocks) if "attn" not in block.submodules}
        if not all(hasattr(self.blocks[layer].linear_attn, "out_proj") for layer in self.recurrent):
            raise ValueError(
                f"the linear attention of {self.hf.config.model_type} is of an unsupported kind."
            )
        self.heads: list[tuple[int, int]] = []
        for layer, block in enumerate(self.blocks):
            count = block.linear_attn.num_v_heads if layer in self.recurrent else self.bridge.cfg.n_heads
            reader = self.projection(layer, "attn.o")
            self.heads.append((count, matrix(reader).shape[1] // count))
            if layer in self.recurrent:
                before = nn.Identity()
                reader.register_forward_pre_hook(lambda _, inputs, point=before: point(inputs[0]))
                self._points |= {("channels", layer): before, ("attention", layer): reader}
        self.n_heads, self.head_size = map(max, zip(*self.heads, strict=True))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Use the fast kernels, in at least fp32, with no gradients and no dropout."""
        with ExitStack() as stack:
            if self._fast[0][0] not in current().forwards:
                stack.enter_context(overriding(self._fast))
                stack.enter_context(scoped(widened=True))
                stack.enter_context(torch.no_grad())
                for module in filter(attrgetter("training"), self._modules):
                    stack.callback(setattr, module, "training", True)
                    module.training = False
            yield

    def hooks(self, hooks: Iterable[tuple[Site, int, Callable[[Any], Any]]]) -> Any:
        """A context in which each site's tensor, in the given layer, passes through its function.

        In the layers of `mixtures`, the neurons come as `Routed`.
        """
        return hooking(
            (self._point(site, layer), self._padded(site, layer, hook)) for site, layer, hook in hooks
        )

    def _point(self, site: Site, layer: int) -> nn.Module:
        if (site, layer) in self._points:
            return self._points[site, layer]
        if site == "middle" and not self.wiring[layer].post_norm:
            return attrgetter(self.blocks[layer].hook_aliases["hook_resid_mid"])(self.blocks[layer])
        # Where a norm follows each sub-layer, the stream is what the FFN reads.
        return attrgetter(_HOOK_POINTS["ffn_input" if site == "middle" else site])(self.blocks[layer])

    def _padded(self, site: Site, layer: int, hook: Hook) -> Hook:
        """Where layers differ in their heads, hooks see the most and the widest, padded with zeros."""
        count, size = self.heads[layer]
        if site != "channels" or (count, size) == (self.n_heads, self.head_size):
            return hook

        def padded(x: Tensor) -> Tensor | None:
            wide = F.pad(x.unflatten(-1, (count, size)), (0, self.head_size - size, 0, self.n_heads - count))
            changed = hook(wide.flatten(-2))
            return None if changed is None else changed.view_as(wide)[..., :count, :size].flatten(-2)

        return padded

    @property
    def norms(self) -> list[nn.Module]:
        return list(filter(is_norm, self._modules))

    def side_input(self, layer: int) -> nn.Module | None:
        """The module whose output Gemma 4 adds to the stream after the FFN's, from the token's identity."""
        return self.blocks[layer].submodules.get("post_per_layer_input_norm")

    @property
    def hooked(self) -> bool:
        """Whether the user has hooks of their own on the model. Its libraries have a few as well."""
        hooks: list[Any] = []
        for module in self._modules:
            hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            if isinstance(module, HookPoint):
                # The bridge's own are permanent. It wraps the user's temporary ones in a function of its own.
                handles = (*module.fwd_hooks, *module.bwd_hooks)
                hooks += [handle.user_hook if handle.is_permanent else None for handle in handles]
        libraries = ("transformers.", "transformer_lens.", "accelerate.", "ffnmem.")
        return not all(str(getattr(hook, "__module__", "")).startswith(libraries) for hook in hooks)

    def projection(self, layer: int, name: str) -> Any:
        """The model's own module for `mlp.in`, `mlp.gate`, `mlp.out` or `attn.o`."""
        if name == "attn.o" and layer in self.recurrent:
            return unwrapped(self.blocks[layer].linear_attn.out_proj)
        if name != "attn.o" and self.n_experts:
            raise ValueError(
                f"{self.hf.config.model_type} is a mixture of experts, with no single FFN in a layer."
            )
        return attrgetter(name)(self.blocks[layer]).original_component

    def after_attention(self, layer: int) -> list[nn.Module]:
        """The block's projections that no other position depends on."""
        names = ["attn.o"]
        names += [] if layer in self.mixtures else ["mlp.in", "mlp.out", *["mlp.gate"] * self.gated]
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

        # The bridge skips the hook point of an embedding that the model goes on to scale, as Granite does.
        noisy = hooking([] if noise is None else [(self.bridge.embed, noise.add)])
        with overriding((block, note) for block in self.blocks), noisy, torch.no_grad(), suppress(_Embedded):
            self.hf(input_ids=ids, use_cache=False)
        return [call.pop(self.argument_names[0]) for call in calls][0].to(ids.device), calls  # noqa: RUF015

    def block(self, layer: int, hidden: Float[Tensor, "row token model"], call: Call) -> Tensor:
        """In a spread model, Accelerate moves the arguments to the block's device."""
        output = self.blocks[layer](hidden, **call)
        return (output[0] if isinstance(output, tuple) else output).to(hidden.device)

    def head(self, hidden: Float[Tensor, "token model"]) -> Float[Tensor, "token vocabulary"]:
        """Logits for states of the residual stream: all that the model does after its last block."""
        output = self._as_block_output(hidden[:, None])
        ids = torch.zeros(len(hidden), 1, dtype=torch.long, device=hidden.device)
        skipped = overriding((block, partial(_constant, output)) for block in self.blocks)
        with self.running(), skipped, torch.set_grad_enabled(hidden.requires_grad):
            return self.hf(input_ids=ids, use_cache=False).logits.squeeze(1).to(hidden.device)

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
