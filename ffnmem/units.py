"""The units that can be changed: FFN neurons and attention heads."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from numpy import ndarray

if TYPE_CHECKING:
    from ffnmem.facts.fact import Fact
    from ffnmem.model.language_model import Model

Kind = Literal["neuron", "head"]
Pairs: TypeAlias = Int[ndarray, "unit 2"]

WITHOUT_ROWS = "facts_without_rows"
# The `expert` of a mixture's neurons that every token uses: a shared expert's, or a dense layer's.
SHARED = -1
_EXPECTED = (
    "Units are a table with the columns layer and neuron (or head), or a list of (layer, neuron) pairs"
)


@dataclass(frozen=True)
class Units:
    """An ordered set of neurons or of heads for each of `facts`. With no `facts`, one set serves every fact.

    `rows` holds three int64 numbers for each unit: the index of its fact, its layer, and its place, which is
    its index within the layer. In a mixture of experts, places are numbered through all the layer's experts,
    which can't be done without the model. Until `checked` has been called, `experts` therefore holds each
    unit's expert, and the place is the index within that expert. `placed` is True once the places are final.
    """

    kind: Kind
    facts: tuple[str, ...]
    rows: bytes = field(repr=False)
    experts: bytes | None = field(default=None, repr=False)
    placed: bool = field(default=False, repr=False)

    @classmethod
    def at(cls, kind: Kind, pairs: Pairs) -> "Units":
        """One set for any fact, from the (layer, place) pairs that the engine uses."""
        return cls(kind, (), np.pad(pairs, [(0, 0), (1, 0)]).astype(np.int64).tobytes(), placed=True)

    @classmethod
    def parse(cls, given: "Neurons") -> "Units":
        """Read a table, or a list of (layer, neuron) pairs or (layer, expert, neuron) triples.

        A table that names several facts gives one set for each. Facts that `for_facts` has recorded as having
        no rows count as named.
        """
        if isinstance(given, Units):
            return given
        kind: Kind = "head" if isinstance(given, pd.DataFrame) and "head" in given else "neuron"
        try:
            if isinstance(given, pd.DataFrame):
                routed = kind == "neuron" and "expert" in given
                numbers = given[["layer", *["expert"] * routed, kind]].to_numpy(float)
            else:
                numbers = np.array([tuple(unit) for unit in given] or np.zeros((0, 2)), dtype=float)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{_EXPECTED}.") from error
        if numbers.shape[1:] not in ((2,), (3,)) or not np.isfinite(numbers).all() or (numbers % 1).any():
            raise ValueError(f"{_EXPECTED}, all whole numbers and all of one kind.")
        owners, facts = np.zeros(len(numbers)), ()
        if isinstance(given, pd.DataFrame) and "fact" in given:
            codes, names = pd.factorize(given["fact"].astype(str), use_na_sentinel=False)
            if len({*names, *given.attrs.get(WITHOUT_ROWS, ())}) > 1 and len(names):
                owners, facts = codes, tuple(names)
        experts = numbers[:, 1].astype(np.int64).tobytes() if numbers.shape[1] == 3 else None
        rows = np.column_stack([owners, numbers[:, 0], numbers[:, -1]]).astype(np.int64)
        return cls(kind, facts, rows.tobytes(), experts)

    def checked(self, model: "Model", kind: Kind | None = None) -> "Units":
        """The units in their places. Refuses those that the model lacks, or that aren't of this `kind`."""
        if kind not in (None, self.kind):
            raise ValueError(f"Expected {kind}s here, but the table holds {self.kind}s.")
        rows = np.frombuffer(self.rows, np.int64).reshape(-1, 3).copy()
        _, layer, place = rows.T
        _check_range(model, "Layer", layer, 0, model.n_layers)
        first, size = 0, _counts(model, self.kind)[layer]
        if self.experts is not None:
            if not model.n_experts:
                raise ValueError(f"These neurons belong to experts, and {model.name} has none.")
            expert, (number, width) = np.frombuffer(self.experts, np.int64), _experts(model, layer)
            _check_range(model, "Expert", expert, np.where(size > number * width, SHARED, 0), number)
            first = np.where(expert == SHARED, number, expert) * width
            size = np.where(expert == SHARED, size - first, width)
        elif model.n_experts and self.kind == "neuron" and len(rows) and not self.placed:
            raise ValueError(
                f"{model.name} is a mixture of experts. Name its neurons by layer, expert and neuron, "
                "as columns or as triples."
            )
        _check_range(model, self.kind.title(), place, 0, size)
        place += first
        return replace(self, rows=rows.tobytes(), experts=None, placed=True)

    @cached_property
    def pairs(self) -> Pairs:
        """All the units as distinct (layer, place) pairs, whichever fact they belong to."""
        return _distinct(self._rows[:, 1:])

    def of(self, fact: "Fact | None") -> Pairs:
        """The fact's units. Text that is no fact has only a shared set."""
        if not self.facts:
            return self.pairs
        if fact is None or fact.id not in self._members:
            raise ValueError(
                f"The table of {self.kind}s is for several facts but has no rows for "
                f"{'plain text' if fact is None else repr(fact.id)}. To use all its rows everywhere, "
                "drop its fact column. Ids must be read as text."
            )
        return _distinct(self._rows[self._members[fact.id], 1:])

    @property
    def _rows(self) -> Int[ndarray, "unit 3"]:
        if self.experts is not None:
            raise TypeError("An expert's neurons have no places until they are checked against a model.")
        return np.frombuffer(self.rows, np.int64).reshape(-1, 3)

    @cached_property
    def _members(self) -> dict[str, ndarray]:
        groups = pd.Series(self._rows[:, 0]).groupby(self._rows[:, 0]).indices
        return {name: groups[number] for number, name in enumerate(self.facts)}


Neurons: TypeAlias = pd.DataFrame | Iterable[tuple[int, ...]] | Units


def as_neurons(model: "Model", given: Neurons | None) -> Units:
    """A caller's neurons, checked against the model. None stands for every neuron."""
    if given is None:
        return Units.at("neuron", np.argwhere(existing(model, "neuron")))
    return Units.parse(given).checked(model, "neuron")


def count(model: "Model", kind: Kind) -> int:
    """How many units of the kind a layer has, at most."""
    return model.n_heads if kind == "head" else model.n_neurons


def existing(model: "Model", kind: Kind) -> Bool[ndarray, "layer unit"]:
    """Which places hold a unit. A layer that has fewer than `count` is padded with zeros."""
    return np.arange(count(model, kind)) < _counts(model, kind)[:, None]


def _counts(model: "Model", kind: Kind) -> Int[ndarray, " layer"]:
    network = model.network
    return np.array([n for n, _ in network.heads] if kind == "head" else [ffn.width for ffn in network.ffns])


def _experts(model: "Model", layers: Int[ndarray, " unit"]) -> Int[ndarray, "2 unit"]:
    """The number and the width of each layer's routed experts."""
    return np.array([(ffn.n_experts, ffn.expert_width) for ffn in model.network.ffns])[layers].T


def _check_range(model: "Model", name: str, numbers: ndarray, least: Any, stop: Any) -> None:
    least, stop = np.broadcast_arrays(least, stop, numbers)[:2]
    for row in np.flatnonzero((numbers < least) | (numbers >= stop))[:1]:
        raise ValueError(
            f"{name} {numbers[row]} is out of range: {model.name} has {least[row]} to {stop[row] - 1}."
        )


def for_facts(table: pd.DataFrame, facts: "Iterable[Fact]") -> pd.DataFrame:
    """Note on a table of units which facts got no rows, so that it is never taken for one shared set."""
    having = set(table["fact"].unique())
    if lacking := [str(fact.id) for fact in facts if fact.id not in having]:
        table.attrs[WITHOUT_ROWS] = lacking
    return table


def _distinct(pairs: Pairs) -> Pairs:
    return pairs[np.sort(np.unique((pairs[:, 0] << 32) + pairs[:, 1], return_index=True)[1])]


def unit_columns(model: "Model", kind: Kind, pairs: Pairs) -> dict[str, ndarray]:
    """The columns that name the units in a user's table."""
    layer, place = pairs.T
    if kind == "head" or not model.n_experts:
        return {"layer": layer, kind: place}
    number, width = _experts(model, layer)
    expert = np.where(place < number * width, place // np.maximum(width, 1), SHARED)
    return {
        "layer": layer,
        "expert": expert,
        kind: place - np.where(expert == SHARED, number, expert) * width,
    }
