"""An edit: a small change of the FFNs' values that is computed apart from being applied."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ffnmem.engine.batches import run
from ffnmem.engine.variants import Variant
from ffnmem.interventions.base import Intervention, applied
from ffnmem.model.kernels import linear
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import isolated, replacing
from ffnmem.units import Neurons, as_neurons

FORMAT = "1"
_PARTS = ("neurons", "keys", "values")


@dataclass(frozen=True, eq=False)
class Update:
    """One layer's change: `keys @ values` is added to the values of `neurons`. On the CPU, in fp32."""

    neurons: Int[Tensor, " neuron"]
    keys: Float[Tensor, "neuron rank"]
    values: Float[Tensor, "rank model"]

    def __post_init__(self) -> None:
        shaped = (self.neurons.ndim, self.values.ndim, self.neurons.dtype) == (1, 2, torch.int64)
        if not shaped or self.keys.shape != (len(self.neurons), len(self.values)):
            raise ValueError("An update's neurons, keys and values don't fit together.")
        if not (self.keys.isfinite().all() and self.values.isfinite().all()):
            raise ValueError("The update holds NaN or infinity.")

    @classmethod
    def of_rows(cls, neurons: Int[Tensor, " neuron"], rows: Float[Tensor, "neuron model"]) -> "Update":
        """Add its own row to each neuron's value."""
        return cls(neurons, torch.eye(len(neurons)), rows.float().cpu())


@dataclass(frozen=True, eq=False, repr=False)
class Edit(Intervention):
    """A low-rank change of some layers' values, for the weights with the hash `weights_hash` alone.

    `failed` holds the ids of the facts whose new answer is not the top answer, even on their own prompt.
    """

    method: str
    model_name: str
    weights_hash: str
    updates: Mapping[int, Update]
    failed: tuple[str, ...] = ()
    changes_modules = only_weights = True

    def __repr__(self) -> str:
        rank = sum(len(update.values) for update in self.updates.values())
        failed = f", failed on {len(self.failed)} of its facts" if self.failed else ""
        return f"Edit({self.method!r} on {self.model_name}, layers {self.layers}, rank {rank}{failed})"

    @property
    def layers(self) -> list[int]:
        return sorted(self.updates)

    def applied(self, model: Model) -> Any:
        """A context in which the model has the edited weights: `ffnmem.applied(model, edit)`."""
        return applied(model, self)

    def context(self, model: Model) -> Any:
        self.check(model)
        return updated(model, self.updates)

    def check(self, model: Model) -> None:
        """Refuse a model with other weights than those that the edit was computed for."""
        # An edit file of 0.1.0 holds the hash of half-precision weights as they are stored.
        if all(model.weights_hash(widened=widened) != self.weights_hash for widened in (True, False)):
            raise ValueError(
                f"This edit belongs to other weights: those of {self.model_name} when it was computed. "
                f"{model.name} is another model, was rounded to another dtype, or is inside an edit already."
            )

    def export(self, model: Model, folder: str | PathLike[str]) -> Path:
        """Write the edited model to a new or empty folder, as a plain `transformers` checkpoint."""
        with self.applied(model):
            return model.export(folder)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the edit as one safetensors file. It replaces an earlier edit there, and no other file."""
        path = Path(path).expanduser()
        tensors = {
            f"{layer}.{part}": getattr(update, part).clone(memory_format=torch.contiguous_format)
            for layer, update in self.updates.items()
            for part in _PARTS
        }
        about = {"method": self.method, "model_name": self.model_name, "weights_hash": self.weights_hash}
        if path.exists() and (path.is_dir() or path.stat().st_size):
            try:
                self.load(path)
            except ValueError as error:
                raise ValueError(f"{path} exists and is not an edit. Save to another file.") from error
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, {"ffnmem_edit": FORMAT, "failed": json.dumps(self.failed), **about})
        except (OSError, SafetensorError) as error:
            raise ValueError(f"Can't write {path}: {error}") from error
        return path

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Edit":
        """Read an edit that `save` wrote."""
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                about = file.metadata() or {}
                if "ffnmem_edit" not in about:
                    raise ValueError("it holds other tensors.")
                if about["ffnmem_edit"] != FORMAT:
                    raise ValueError(f"its format, {about['ffnmem_edit']!r}, needs a newer ffnmem.")
                layers = sorted({int(name.partition(".")[0]) for name in file.keys()})  # noqa: SIM118
                updates = {
                    layer: Update(*(file.get_tensor(f"{layer}.{part}").clone() for part in _PARTS))
                    for layer in layers
                }
            failed = tuple(json.loads(about["failed"]))
            return cls(about["method"], about["model_name"], about["weights_hash"], updates, failed)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Can't read {path} as an edit: {error}") from error


def updated(model: Model, updates: Mapping[int, Update]) -> Any:
    """A context in which the layers' down projections are replaced by copies with the updates added."""
    weights: list[tuple[Tensor, Tensor]] = []
    for layer, update in updates.items():
        change = linear(update.keys.to(model.device), update.values.T.to(model.device))
        weights += model.network.ffns[layer].shifted(update.neurons, change)
    return replacing(weights)


def takes(model: Model, prompts: Sequence[Passage], updates: Mapping[int, Update]) -> list[bool]:
    """Whether each prompt's answer is the top one under the updates."""
    with updated(model, updates):
        return [outcome.rank == 1 for outcome in run(model, list(map(Variant, prompts)), ranks=True)]


def by_layer(model: Model, neurons: Neurons) -> dict[int, Int[Tensor, " neuron"]]:
    pairs = torch.from_numpy(as_neurons(model, neurons).pairs)
    return {layer: pairs[pairs[:, 0] == layer, 1] for layer in pairs[:, 0].unique().tolist()}


@isolated
def erase(model: Model, neurons: Neurons) -> Edit:
    """An edit that zeroes the neurons' values, which equals `ablate` at all positions of every text."""
    updates = {
        layer: Update.of_rows(own, -model.values(layer, own))
        for layer, own in by_layer(model, neurons).items()
    }
    return Edit("erase", model.name, model.weights_hash(), updates)
