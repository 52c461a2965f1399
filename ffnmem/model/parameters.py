"""A model's weights by part and layer."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn
from transformer_lens.model_bridge.generalized_components import NormalizationBridge

from ffnmem.model.language_model import Model

Part = Literal["ffn", "keys", "values", "attention", "norms", "embeddings"]


def weights_of(model: Model, part: Part, layer: int) -> list[nn.Parameter]:
    """A part's weights and biases. `keys` and `values` make up `ffn`.

    `norms` are the block's own, also where BERT keeps them inside a sub-layer. `embeddings` is all that lies
    outside the blocks, the last norm and the head included, whatever the `layer`.
    """
    block = model.network.blocks[layer]
    if part == "embeddings":
        return _without(_weights(model.network.hf), _weights(*model.network.blocks))
    if part == "ffn":
        return weights_of(model, "keys", layer) + weights_of(model, "values", layer)
    if part in ("keys", "values"):
        names = ["mlp.out"] if part == "values" else ["mlp.in", *["mlp.gate"] * model.network.gated]
        return _weights(*(model.network.projection(layer, name) for name in names))
    norms = _weights(*(module for module in block.children() if isinstance(module, NormalizationBridge)))
    return norms if part == "norms" else _without(_weights(block.attn), norms)


def size_of(model: Model, weights: Iterable[nn.Parameter]) -> int:
    """The number of parameters. The bridge keeps a fused q/k/v projection beside its split copies."""
    fused = _weights(*(b.attn.qkv for b in model.network.blocks if "qkv" in b.attn.submodules))
    return sum(weight.numel() for weight in _without(weights, fused))


def _weights(*modules: Any) -> list[nn.Parameter]:
    return list(nn.ModuleList(modules).parameters())


def _without(weights: Iterable[nn.Parameter], others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    unwanted = set(others)
    return [weight for weight in weights if weight not in unwanted]
