"""Other rules for the backward pass. Each leaves the forward pass as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from ffnmem.engine.variants import SITES
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.scope import Hook, hooking, overriding


@contextmanager
def relevance_rules(model: Model) -> Iterator[None]:
    """Use the backward pass of layer-wise relevance propagation.

    Each norm's scale and each nonlinearity's gain f(x)/x are treated as constants. In a gated FFN, each of
    the two factors of the product gets half of the gradient.
    """
    model.require("gating", "relp")
    network = model.network
    sides: tuple[Site, ...] = ("gate", "up") if network.gated else ("up",)
    inputs: dict[Site, Tensor] = {}
    hooks: dict[Site, Any] = {site: partial(inputs.__setitem__, site) for site in sides} | {
        "neurons": lambda y: _linear_in(y, *inputs.values())
    }
    dense = [layer for layer in range(model.n_layers) if layer not in network.mixtures]
    with (
        _held_norms(model),
        network.hooks((site, layer, hook) for site, hook in hooks.items() for layer in dense),
        overriding((mixture.product, _linear_in) for mixture in network.mixtures.values()),
    ):
        yield


@contextmanager
def direct_paths(model: Model) -> Iterator[None]:
    """Let gradients flow along the residual stream alone, and not through attention or a later neuron.

    Each norm's scale is treated as a constant.
    """
    network, layers, detach = model.network, range(model.n_layers), methodcaller("detach")
    hooks = ((site, layer, detach) for site in SITES.values() for layer in layers)
    sides = ((side, detach) for side in map(network.side_input, layers) if side is not None)
    with _held_norms(model), network.hooks(hooks), hooking(sides):
        yield


def stream_with(
    model: Model,
    layer: int,
    before: Float[Tensor, "*batch model"],
    part: Float[Tensor, "*batch model"],
    whole: Float[Tensor, "*batch model"],
) -> Float[Tensor, "*batch model"]:
    """A block's output if its FFN added only `part` of its `whole` output to the stream `before` it.

    Gemma 2 and OLMo 2 normalise what the FFN adds, here by the scale of the whole. BERT normalises the sum.
    """
    wiring = model.network.wiring[layer]
    if (norm := wiring.norm) is None:
        return before + wiring.scale * part
    if wiring.post_norm:
        return norm(before + part).to(before.device)
    gain = wiring.scale * _scale(model, norm, part) / _scale(model, norm, whole)
    return before + norm(part).to(before.device) * gain


@contextmanager
def _held_norms(model: Model) -> Iterator[None]:
    """In the backward pass, treat each norm's scale as a constant.

    The routing weights and the gain of the GELU in a masked model's head are treated as constants too.
    """

    def hold(norm: Any, x: Tensor, *gate: Tensor) -> Tensor:
        x = x.to(next(norm.parameters(), x).device)
        y, scale, bias = (
            type(norm).forward(norm, x, *gate),
            _scale(model, norm, x),
            getattr(norm, "bias", None),
        )
        # This is zero, and its gradient cancels what flows through the norm's own scale.
        return y + (y if bias is None else y - bias).detach() * (scale / scale.detach() - 1).to(y.dtype)

    network = model.network
    with (
        network.running(),
        hooking(_held_gains(model)),
        overriding((norm, partial(hold, norm)) for norm in network.norms),
        network.hooks(("routing", layer, Tensor.detach) for layer in network.mixtures),
    ):
        yield


def _held_gains(model: Model) -> Iterator[tuple[nn.Module, Hook]]:
    """Hooks before and after each nonlinearity outside the FFNs. RoBERTa's head has no module for its own."""
    network, bridge = model.network, model.bridge
    sided = [block for layer, block in enumerate(network.blocks) if network.side_input(layer)]
    ends = [(block.per_layer_input_gate, block.act_fn) for block in sided]
    if model.masked:
        ends.append((bridge.mlm_head, getattr(bridge, "head_ln", bridge.ln_final).hook_in))
    inputs: list[Tensor] = []
    for before, after in ends:
        yield before, inputs.append
        yield after, lambda y: _linear_in(y, inputs.pop().to(y.device))


def _scale(model: Model, norm: Any, x: Tensor) -> Tensor:
    """What a norm divides by."""
    x = x.float()
    if "RMS" not in type(norm).__name__:
        x = x - x.mean(-1, keepdim=True)
    eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", model.bridge.cfg.eps)
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _linear_in(y: Tensor, *factors: Tensor) -> Tensor:
    """`y`, with the gradient that it would have as a constant times each factor, shared evenly among them."""
    result = y.detach()
    for x in factors:
        gain = (y.detach() / x.detach()).nan_to_num(0.0, 0.0, 0.0)
        result = result + gain / len(factors) * (x - x.detach())
    return result
