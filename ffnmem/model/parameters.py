"""A model's weights by part and layer."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn
from transformer_lens.model_bridge.generalized_components import JointGateUpMLPBridge

from ffnmem.model.ffn import is_norm, unwrapped
from ffnmem.model.language_model import Model

Part = Literal["ffn", "keys", "values", "attention", "norms", "embeddings"]


def weights_of(model: Model, part: Part, layer: int) -> list[nn.Parameter]:
    """A part's weights and biases. `keys` and `values` make up `ffn`; a router counts among the keys.

    `norms` are the block's own, also where BERT keeps them inside a sub-layer. `embeddings` is all that lies
    outside the blocks, the last norm and the head included, whatever the `layer`. Gemma 4's per-layer
    embeddings and their projections count among them.
    """
    block = model.network.blocks[layer]
    if part == "embeddings":
        sides = [
            part
            for b in model.network.blocks
            for name, part in b.submodules.items()
            if name.startswith("per_layer")
        ]
        return _without(_weights(model.network.hf), _weights(*model.network.blocks)) + _weights(*sides)
    if part == "ffn":
        return weights_of(model, "keys", layer) + weights_of(model, "values", layer)
    if part in ("keys", "values") and model.n_experts:
        ffn = model.network.ffns[layer]
        values = [weight for name, weight in ffn.module.named_parameters() if "down_proj" in name]
        return values if part == "values" else _without(_weights(ffn.module), values)
    if part == "values":
        return _weights(model.network.projection(layer, "mlp.out"))
    if part == "keys":
        names = ["mlp.in", *["mlp.gate"] * model.network.gated]
        keys = [model.network.projection(layer, name) for name in names]
        # The FFN's own module may hold a fused copy of them, or the weights of a learnt nonlinearity.
        whole = [] if block.mlp.name is None else [block.mlp.original_component]
        return _without(_weights(*keys, *whole), weights_of(model, "values", layer))
    norms = _weights(*(module for module in block.children() if is_norm(unwrapped(module))))
    attention = block.linear_attn if layer in model.network.recurrent else block.attn
    return norms if part == "norms" else _without(_weights(attention), norms)


def size_of(model: Model, weights: Iterable[nn.Parameter]) -> int:
    """The number of parameters. The bridge keeps a fused projection beside its split copies."""
    blocks = model.network.blocks
    fused = [b.attn.qkv for b in blocks if "attn" in b.submodules and "qkv" in b.attn.submodules]
    fused += [module for block in blocks for module in _fused_keys(block)]
    return sum(weight.numel() for weight in _without(weights, _weights(*fused)))


def _fused_keys(block: Any) -> list[nn.Module]:
    """The projection that holds both the gate and the keys, which is the one that a checkpoint has."""
    fused = isinstance(block.mlp, JointGateUpMLPBridge)
    return [getattr(block.mlp.original_component, block.mlp.fused_attr)] if fused else []


def _weights(*modules: Any) -> list[nn.Parameter]:
    return list(nn.ModuleList(modules).parameters())


def _without(weights: Iterable[nn.Parameter], others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    unwanted = set(others)
    return [weight for weight in weights if weight not in unwanted]
