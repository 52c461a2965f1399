"""Sets of neurons: reading them from a caller's table, and changing them."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.variants import Change
from ffnmem.facts.fact import Fact
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site

Neurons: TypeAlias = pd.DataFrame | Iterable[tuple[int, int]]


def as_pairs(model: Model, neurons: Neurons) -> Int[ndarray, "neuron 2"]:
    """Distinct (layer, neuron) pairs in the order given, each checked against the model."""
    expected = "neurons must be a table with the columns layer and neuron, or a list of (layer, neuron) pairs"
    try:
        if isinstance(neurons, pd.DataFrame):
            numbers = neurons[["layer", "neuron"]].to_numpy(float)
        else:
            numbers = np.array([(layer, neuron) for layer, neuron in neurons], dtype=float).reshape(-1, 2)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{expected}.") from error
    if not np.isfinite(numbers).all() or (numbers % 1).any():
        raise ValueError(f"{expected}, all whole numbers.")
    for name, column, count in zip(
        ("Layer", "Neuron"), numbers.T, (model.n_layers, model.n_neurons), strict=True
    ):
        if len(outside := column[(column < 0) | (column >= count)]):
            raise ValueError(f"{name} {outside[0]:.0f} is out of range: {model.name} has 0 to {count - 1}.")
    pairs = numbers.astype(np.int64)
    return pairs[np.sort(np.unique(pairs[:, 0] * model.n_neurons + pairs[:, 1], return_index=True)[1])]


def pairs_by_fact(
    model: Model, facts: Iterable[Fact], neurons: Neurons
) -> dict[str, Int[ndarray, "neuron 2"]]:
    """Each fact's neurons: its own rows if the table names several facts, and otherwise all of them."""
    ids = [fact.id for fact in facts]
    if not (
        isinstance(neurons, pd.DataFrame) and "fact" in neurons and neurons["fact"].nunique(dropna=False) > 1
    ):
        return dict.fromkeys(ids, as_pairs(model, neurons))
    own = neurons[neurons["fact"].astype(str).isin(ids)]
    found = {str(name): as_pairs(model, rows) for name, rows in own.groupby("fact", sort=False)}
    for name in ids:
        if name not in found:
            raise ValueError(
                f"The neurons table names several facts but has no rows for {name!r}. "
                "To use all of its neurons on every fact, drop its fact column. Ids must be read as text."
            )
    return found


def change_neurons(
    pairs: Int[ndarray, "neuron 2"],
    positions: Sequence[int],
    *,
    scale: float = 0.0,
    shift: Float[Tensor, "layer *position neuron"] | None = None,
    site: Site = "neurons",
) -> list[Change]:
    """Scale the neurons, by default to zero, and add their entries of `shift`, which covers every neuron."""
    changes = []
    for layer in np.unique(pairs[:, 0]).tolist():
        units = pairs[pairs[:, 0] == layer, 1]
        own = None if shift is None else shift[layer][..., torch.from_numpy(units)]
        changes.append(Change(site, layer, positions, units, scale, own))
    return changes
