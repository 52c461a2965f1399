"""Other rules for the backward pass. Each leaves the forward pass as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformer_lens.model_bridge.generalized_components import NormalizationBridge

from ffnmem.engine.unembedding import norm_after_ffn
from ffnmem.engine.variants import SITES
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.scope import overriding


@contextmanager
def relevance_rules(model: Model) -> Iterator[None]:
    """Hold each norm's scale and each nonlinearity's gain, and give each side of a gate half."""
    network = model.network
    sides: tuple[Site, ...] = ("gate", "up") if network.gated else ("up",)
    inputs: dict[Site, Tensor] = {}
    hooks: dict[Site, Any] = {site: partial(inputs.__setitem__, site) for site in sides} | {
        "neurons": lambda y: _linear_in(y, *inputs.values())
    }
    with (
        _held_norms(model),
        network.hooks((s, n, hook) for s, hook in hooks.items() for n in range(model.n_layers)),
    ):
        yield


@contextmanager
def direct_paths(model: Model) -> Iterator[None]:
    """Hold each norm's scale, and let no gradient through attention or through a later neuron."""
    hooks = ((site, layer, Tensor.detach) for site in SITES.values() for layer in range(model.n_layers))
    with _held_norms(model), model.network.hooks(hooks):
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
    norm = norm_after_ffn(model, layer)
    if norm is None:
        return before + part
    if model.masked:
        return norm(before + part)
    return before + norm(part) * (_scale(model, norm, part) / _scale(model, norm, whole)).to(part.dtype)


@contextmanager
def _held_norms(model: Model) -> Iterator[None]:
    """Also holds the gain of the GELU in a masked model's head."""

    def hold(norm: Any, x: Tensor) -> Tensor:
        y, scale, bias = type(norm).forward(norm, x), _scale(model, norm, x), getattr(norm, "bias", None)
        # This is zero, and its gradient cancels what flows through the norm's own scale.
        return y + (y if bias is None else y - bias).detach() * (scale / scale.detach() - 1).to(y.dtype)

    modules = torch.nn.Module.modules(model.network.hf)
    norms = [module.original_component for module in modules if isinstance(module, NormalizationBridge)]
    with model.network.running(), _HeldGelu(), overriding((norm, partial(hold, norm)) for norm in norms):
        yield


class _HeldGelu(TorchFunctionMode):
    """RoBERTa's head calls GELU as a function, so there is no module to hook."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return _linear_in(result, args[0]) if func is F.gelu else result


def _scale(model: Model, norm: Any, x: Tensor) -> Tensor:
    """What a norm divides by."""
    x = x.float()
    if "RMS" not in type(norm).__name__:
        x = x - x.mean(-1, keepdim=True)
    return (x.square().mean(-1, keepdim=True) + model.bridge.cfg.eps).sqrt()


def _linear_in(y: Tensor, *factors: Tensor) -> Tensor:
    """`y`, with the gradient that it would have as a constant times each factor, shared evenly among them."""
    result = y.detach()
    for x in factors:
        gain = (y.detach() / x.detach()).nan_to_num(0.0, 0.0, 0.0)
        result = result + gain / len(factors) * (x - x.detach())
    return result
