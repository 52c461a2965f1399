"""The units that can be changed: FFN neurons and attention heads."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy import ndarray

if TYPE_CHECKING:
    from ffnmem.facts.fact import Fact
    from ffnmem.model.language_model import Model

Kind = Literal["neuron", "head"]
Pairs: TypeAlias = Int[ndarray, "unit 2"]

WITHOUT_ROWS = "facts_without_rows"
_EXPECTED = (
    "Units are a table with the columns layer and neuron (or head), or a list of (layer, neuron) pairs"
)


@dataclass(frozen=True)
class Units:
    """Units of one kind, in order: a set for each of `facts` or, if there are none, one set for any fact.

    `rows` holds an int64 triple for each unit: the number of its fact, its layer, and its place there.
    """

    kind: Kind
    facts: tuple[str, ...]
    rows: bytes = field(repr=False)

    @classmethod
    def parse(cls, given: "Neurons") -> "Units":
        """A table has a set for each fact if it names several, counting those for which a verb found none."""
        if isinstance(given, Units):
            return given
        kind: Kind = "head" if isinstance(given, pd.DataFrame) and "head" in given else "neuron"
        try:
            if isinstance(given, pd.DataFrame):
                numbers = given[["layer", kind]].to_numpy(float)
            else:
                numbers = np.array([(layer, neuron) for layer, neuron in given], dtype=float).reshape(-1, 2)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{_EXPECTED}.") from error
        if not np.isfinite(numbers).all() or (numbers % 1).any():
            raise ValueError(f"{_EXPECTED}, all whole numbers and all of one kind.")
        owners, facts = np.zeros(len(numbers)), ()
        if isinstance(given, pd.DataFrame) and "fact" in given:
            codes, names = pd.factorize(given["fact"].astype(str), use_na_sentinel=False)
            if len({*names, *given.attrs.get(WITHOUT_ROWS, ())}) > 1 and len(names):
                owners, facts = codes, tuple(names)
        return cls(kind, facts, np.column_stack([owners, numbers]).astype(np.int64).tobytes())

    def checked(self, model: "Model", kind: Kind | None = None) -> "Units":
        """Refuse units that the model lacks, or that are not of the `kind` that a verb takes."""
        if kind not in (None, self.kind):
            raise ValueError(f"Expected {kind}s here, but the table holds {self.kind}s.")
        counts = {"Layer": model.n_layers, self.kind.title(): count(model, self.kind)}
        for (name, most), column in zip(counts.items(), self._rows.T[1:], strict=True):
            if len(outside := column[(column < 0) | (column >= most)]):
                raise ValueError(f"{name} {outside[0]} is out of range: {model.name} has 0 to {most - 1}.")
        return self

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
        return np.frombuffer(self.rows, np.int64).reshape(-1, 3)

    @cached_property
    def _members(self) -> dict[str, ndarray]:
        groups = pd.Series(self._rows[:, 0]).groupby(self._rows[:, 0]).indices
        return {name: groups[number] for number, name in enumerate(self.facts)}


Neurons: TypeAlias = pd.DataFrame | Iterable[tuple[int, int]] | Units


def as_neurons(model: "Model", given: Neurons | None) -> Units:
    """A caller's neurons, checked against the model. None stands for every neuron."""
    if given is None:
        every = np.indices((1, model.n_layers, model.n_neurons), dtype=np.int64).reshape(3, -1).T
        return Units("neuron", (), every.tobytes())
    return Units.parse(given).checked(model, "neuron")


def count(model: "Model", kind: Kind) -> int:
    """How many units of the kind each layer has."""
    return model.n_heads if kind == "head" else model.n_neurons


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
    return {"layer": pairs[:, 0], kind: pairs[:, 1]}
