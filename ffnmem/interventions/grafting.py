"""Weight grafting: run a model with some of its weights taken from a fine-tuned copy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import pandas as pd
import torch
from torch import nn

from ffnmem.engine.results import effect_table
from ffnmem.facts.fact import Facts
from ffnmem.interventions.base import Intervention, applied
from ffnmem.interventions.measuring import answers
from ffnmem.model.language_model import Model
from ffnmem.model.parameters import Part, size_of, weights_of
from ffnmem.model.prompts import encode
from ffnmem.model.scope import isolated, replacing
from ffnmem.progress import progress
from ffnmem.splitting import splits
from ffnmem.validation import Layers, chosen, layers_or_all

Parts = Part | Iterable[Part] | Mapping[Part, Layers]
Piece = tuple[Part, int]


@dataclass(frozen=True)
class Graft(Intervention):
    donor: Model
    pieces: tuple[Piece, ...]
    changes_modules = only_weights = True

    def context(self, model: Model) -> Any:
        pairs = zip(*_weights(model, self.donor, self.pieces), strict=True)
        return replacing(
            (own, other.detach().to(own.device, torch.promote_types(own.dtype, other.dtype), copy=True))
            for own, other in pairs
        )


def grafted(model: Model, donor: Model, parts: Parts = "ffn", *, layers: Layers = None) -> Any:
    """Inside the block, `model` has the donor's weights for `parts`, in `layers` or in all of them.

    The parts are `"ffn"` (or its `"keys"` and `"values"`), `"attention"`, the blocks' `"norms"`, and
    `"embeddings"`, which is all outside the blocks. A mapping such as `{"ffn": [3, 4], "attention": 9}`
    gives each part its own layers. On leaving, the model's own weights are back bit for bit.
    """
    return applied(model, Graft(donor, tuple(_pieces(model, parts, layers))))


@splits()
@isolated
def graft(
    model: Model,
    facts: Facts,
    donor: Model,
    *,
    parts: Parts = "ffn",
    layers: Layers = None,
    by_layer: bool = False,
) -> pd.DataFrame:
    """Measure the answers before and after the graft that `grafted` describes.

    `parameters` counts the weights taken. With `by_layer` each layer is grafted alone and has its own row.
    """
    pieces = _pieces(model, parts, layers)
    names = list(dict.fromkeys(part for part, _ in pieces))
    if by_layer and "embeddings" in names:
        raise ValueError("by_layer can't graft the embeddings, which are in no layer.")
    steps = sorted({layer for _, layer in pieces})
    groups = [[piece for piece in pieces if piece[1] == layer] for layer in steps] if by_layer else [pieces]
    sizes = [size_of(model, _weights(model, donor, group)[0]) for group in groups]
    prompts = encode(model, facts)
    before, tables = answers(model, prompts), []
    with progress("Grafting", len(groups)) as advance:
        for layer, group, size in zip(steps, groups, sizes, strict=False):
            table = effect_table(model, prompts, before, answers(model, prompts, Graft(donor, tuple(group))))
            place = {"layer": layer} if by_layer else {}
            tables.append(table.assign(parts="+".join(names), **place, parameters=size))
            advance(1)
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _pieces(model: Model, parts: Parts, layers: Layers) -> list[Piece]:
    if isinstance(parts, Mapping) and layers is not None:
        raise ValueError("parts already gives each part its layers. Leave out layers=.")
    shared = layers_or_all(layers, model.n_layers)
    return [
        (part, layer)
        for part in chosen("part", parts, get_args(Part))
        for layer in (layers_or_all(parts[part], model.n_layers) if isinstance(parts, Mapping) else shared)
    ]


def _weights(
    model: Model, donor: Model, pieces: Iterable[Piece]
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The model's weights for the pieces, each once, and the donor's that match them."""
    if not isinstance(donor, Model):
        raise ValueError(f"donor must be a model from load_model, not a {type(donor).__name__}.")
    ours, theirs = _shape(model), _shape(donor)
    if ours != theirs:
        raise ValueError(f"{donor.name} ({theirs}) is no copy of {model.name} ({ours}).")
    own, others = (
        list(dict.fromkeys(weight for piece in pieces for weight in weights_of(one, *piece)))
        for one in (model, donor)
    )
    if [weight.shape for weight in own] != [weight.shape for weight in others]:
        raise ValueError(f"The weights to graft differ in shape between {model.name} and {donor.name}.")
    return own, others


def _shape(model: Model) -> str:
    sizes = f"{model.n_layers} layers, {model.n_heads} heads, width {model.d_model}"
    return f"{model.network.hf.config.model_type}, {sizes}, {model.n_neurons} neurons"
