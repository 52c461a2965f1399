"""Replace an FFN's nonlinearity by its best linear fit, which leaves one matrix where there were two."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import scan
from ffnmem.engine.reading import ordinary_text, ordinary_tokens
from ffnmem.engine.results import effect_table
from ffnmem.engine.variants import Outcome
from ffnmem.facts.corpus import Corpus, read_corpus
from ffnmem.facts.fact import Facts
from ffnmem.interventions.base import Intervention, applied
from ffnmem.interventions.measuring import answers
from ffnmem.model.kernels import matrix
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage, Prompt, encode, excerpts
from ffnmem.model.scope import Hook, isolated
from ffnmem.splitting import splits
from ffnmem.validation import Layers, layers_or_all

# Each input of the nonlinearity: the column of its slope, and the projection that makes it.
_INPUTS: dict[Site, tuple[str, str]] = {"up": ("slope", "mlp.in"), "gate": ("gate_slope", "mlp.gate")}


@dataclass(frozen=True)
class Linear(Intervention):
    """Replace the activations in `layers` by the linear fits of `fit_linear`.

    `lines` holds the fp32 slopes and intercepts of each layer in turn.
    """

    layers: tuple[int, ...]
    lines: bytes = field(repr=False)
    changes_modules = True

    @classmethod
    def of(cls, model: Model, fit: pd.DataFrame, layers: Layers) -> "Linear":
        lines = _lines(model, fit, layers)
        return cls(tuple(lines), np.stack(list(lines.values())).tobytes())

    def context(self, model: Model) -> Any:
        numbers = np.frombuffer(self.lines, np.float32).reshape(len(self.layers), -1, model.n_neurons)
        inputs, hooks = _watching(model, self.layers)

        def straighten(line: Tensor, activations: Tensor) -> Tensor:
            line = line.to(activations.device)
            terms = (slope * inputs[site] for slope, site in zip(line[:-1], _sites(model), strict=True))
            return sum(terms, line[-1]).to(activations.dtype).view_as(activations)

        for layer, line in zip(self.layers, torch.tensor(numbers, device=model.device), strict=True):
            hooks.append(("neurons", layer, partial(straighten, line)))
        return model.network.hooks(hooks)


@splits()
@isolated
def linearize(
    model: Model,
    facts: Facts,
    layers: Layers = None,
    *,
    corpus: Corpus | None = None,
    fit: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Make the FFNs of `layers`, by default all, linear at every position, and measure the answer.

    The lines are those of `fit`, a table from `fit_linear`, or else are fitted on `corpus`, which defaults to
    the package's own text in the prompt's language.
    """
    if fit is not None and corpus is not None:
        raise ValueError("Give corpus= to fit the lines or fit= to reuse them, not both.")
    chosen = None if layers is None else layers_or_all(layers, model.n_layers)
    prompts = encode(model, facts)
    by_text: dict[tuple[str, ...], list[Prompt]] = defaultdict(list)
    for prompt in prompts:
        by_text[tuple(ordinary_text(prompt)) if fit is None and corpus is None else ()].append(prompt)
    after: dict[Prompt, Outcome] = {}
    for texts, own in by_text.items():
        lines = fit_linear(model, texts or corpus, layers=chosen) if fit is None else fit
        after.update(zip(own, answers(model, own, Linear.of(model, lines, chosen)), strict=True))
    return effect_table(model, prompts, answers(model, prompts), [after[prompt] for prompt in prompts])


@splits(whole=True)
@isolated
def fit_linear(model: Model, corpus: Corpus | None = None, *, layers: Layers = None) -> pd.DataFrame:
    """Each neuron's least-squares line on a corpus: activation ≈ `slope` · expansion + `intercept`.

    A gated FFN adds `gate_slope` · gate. `r2` is the share of the activation's variance explained.
    """
    chosen, sites = layers_or_all(layers, model.n_layers), _sites(model)
    size = len(sites) + 2
    moments = {layer: torch.zeros(size, size, model.n_neurons, dtype=torch.float64) for layer in chosen}

    def add(rows: Sequence[Passage], layer: int, activations: Tensor) -> None:
        seen = [inputs[site].view_as(activations).to(activations.device) for site in sites] + [activations]
        terms = [ordinary_tokens(model, rows, x) for x in seen]
        terms.insert(0, torch.ones_like(terms[0]))
        for i, j in zip(*np.triu_indices(size), strict=True):
            moments[layer][i, j] += (terms[i] * terms[j]).sum(0).cpu()

    inputs, hooks = _watching(model, chosen)
    with model.network.hooks(hooks):
        scan(model, excerpts(model, read_corpus(corpus)), add, layers=chosen)
    if moments[chosen[0]][0, 0, 0] < size:
        raise ValueError("The corpus has too little text to fit a line on.")
    return pd.concat([_solve(layer, sums, sites) for layer, sums in moments.items()], ignore_index=True)


def linearized(model: Model, fit: pd.DataFrame, layers: Layers = None) -> Any:
    """Within the `with` block, the FFNs of `layers` use the linear fits in `fit`, a table from `fit_linear`.

    `layers` defaults to all the layers in `fit`.
    """
    return applied(model, Linear.of(model, fit, layers))


@isolated
def collapse(
    model: Model, fit: pd.DataFrame, layer: int
) -> tuple[Float[Tensor, "input output"], Float[Tensor, " output"]]:
    """The one matrix W and bias b with which a linear FFN computes x · W + b."""
    *slopes, intercept = torch.tensor(_lines(model, fit, layer)[layer], device=model.device)
    keys = torch.zeros(model.n_neurons, model.d_model, device=model.device)
    for slope, site in zip(slopes, _sites(model), strict=True):
        projection = model.network.projection(layer, _INPUTS[site][1])
        keys += slope[:, None] * matrix(projection).to(model.device)
        intercept = intercept + slope * _bias(model, projection)
    values = model.values(layer).to(model.device, torch.float32)
    return keys.T @ values, intercept @ values + _bias(model, model.network.projection(layer, "mlp.out"))


def _solve(layer: int, sums: Float[Tensor, "term term neuron"], sites: list[Site]) -> pd.DataFrame:
    """`sums` holds the upper triangle of the products of 1, the inputs and the activation."""
    upper = (sums / sums[0, 0]).permute(2, 0, 1)
    means, products = upper[:, 0, 1:], (upper + upper.triu(1).mT)[:, 1:, 1:]
    covariance = products - means[:, :, None] * means[:, None]
    shared, variance = covariance[:, :-1, -1], covariance[:, -1, -1]
    slopes = (torch.linalg.pinv(covariance[:, :-1, :-1], hermitian=True) @ shared[..., None])[..., 0]
    columns = {_INPUTS[site][0]: slope for site, slope in zip(sites, slopes.T, strict=True)}
    columns["intercept"] = means[:, -1] - (slopes * means[:, :-1]).sum(1)
    columns["r2"] = torch.where(variance > 0, (slopes * shared).sum(1) / variance, 1.0).clamp(0, 1)
    numbers = {name: column.numpy() for name, column in columns.items()}
    return pd.DataFrame({"layer": layer, "neuron": np.arange(len(means)), **numbers})


def _watching(model: Model, layers: Iterable[int]) -> tuple[dict[Site, Tensor], list[tuple[Site, int, Hook]]]:
    """The nonlinearity's inputs in whichever of the layers ran last, and the hooks that keep them there."""
    inputs: dict[Site, Tensor] = {}
    return inputs, [
        (site, layer, partial(inputs.__setitem__, site)) for layer in layers for site in _sites(model)
    ]


def _lines(model: Model, fit: pd.DataFrame, layers: Layers) -> dict[int, Float[np.ndarray, "term neuron"]]:
    columns = [*(_INPUTS[site][0] for site in _sites(model)), "intercept"]
    if not isinstance(fit, pd.DataFrame) or not {"layer", "neuron", *columns} <= set(fit):
        raise ValueError(f"fit must be a table from fit_linear, with the columns {', '.join(columns)}.")
    lines = {}
    for layer in layers_or_all(fit["layer"].unique() if layers is None else layers, model.n_layers):
        own = fit[fit["layer"] == layer].sort_values("neuron")
        if not np.array_equal(own["neuron"], np.arange(model.n_neurons)):
            raise ValueError(f"fit lacks a line for each of the {model.n_neurons} neurons of layer {layer}.")
        lines[layer] = own[columns].to_numpy(np.float32).T
    return lines


def _sites(model: Model) -> list[Site]:
    model.require("dense", "Making an FFN linear")
    return ["up", "gate"] if model.network.gated else ["up"]


def _bias(model: Model, projection: torch.nn.Linear) -> Tensor | float:
    return 0.0 if projection.bias is None else projection.bias.detach().to(model.device, torch.float32)
