"""An edit: a small change of the FFNs' values that is computed apart from being applied."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import xxhash
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ffnmem.engine.batches import run
from ffnmem.engine.variants import Variant
from ffnmem.facts.rewrite import Rewrite
from ffnmem.interventions.base import Intervention, applied
from ffnmem.interventions.saying import as_written
from ffnmem.model.disk_cache import as_tensor
from ffnmem.model.kernels import linear
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt
from ffnmem.model.scope import isolated, replacing
from ffnmem.units import Neurons, as_neurons

FORMAT = "2"
_PARTS = ("neurons", "keys", "values", "activations")


@dataclass(frozen=True, eq=False)
class Update:
    """One layer's change: `keys @ values` is added to the values of `neurons`. On the CPU, in fp32.

    The change is a sum of rank-one terms, each a column of `keys` times a row of `values`. For each term,
    `activations` holds the neurons' activations at the subject that the term was solved for. Later edits must
    preserve the layer's output for these activations.
    """

    neurons: Int[Tensor, " neuron"]
    keys: Float[Tensor, "neuron rank"]
    values: Float[Tensor, "rank model"]
    activations: Float[Tensor, "rank neuron"] | None = None

    def __post_init__(self) -> None:
        shaped = (self.neurons.ndim, self.values.ndim, self.neurons.dtype) == (1, 2, torch.int64)
        kept = self.keys.T if self.activations is None and self.keys.ndim == 2 else self.activations
        if (
            not shaped
            or kept is None
            or not self.keys.shape == kept.shape[::-1] == (len(self.neurons), len(self.values))
        ):
            raise ValueError("An update's neurons, keys and values don't fit together.")
        if not all(part.isfinite().all() for part in (self.keys, self.values, kept)):
            raise ValueError("The update holds NaN or infinity.")

    def only(self, terms: Sequence[int]) -> "Update":
        """The update with these of its rank-one terms."""
        rows = list(terms)
        kept = None if self.activations is None else self.activations[rows]
        return replace(self, keys=self.keys[:, rows], values=self.values[rows], activations=kept)

    @classmethod
    def of_rows(cls, neurons: Int[Tensor, " neuron"], rows: Float[Tensor, "neuron model"]) -> "Update":
        """Add its own row to each neuron's value."""
        return cls(neurons, torch.eye(len(neurons)), rows.float().cpu())


@dataclass(frozen=True, eq=False, repr=False)
class Edit(Intervention):
    """A low-rank change of some layers' values. It applies only to the weights with the hash `weights_hash`.

    `rewrites` lists every rewrite in the edit, oldest first, and `subjects` names the subject of each
    rank-one term. `failed` holds the ids of the facts whose new answer is not the top answer, even on their
    own prompt. If this edit continues an earlier one, `taken` holds the ids of the earlier facts that were
    once edited successfully.
    """

    method: str
    model_name: str
    weights_hash: str
    updates: Mapping[int, Update]
    failed: tuple[str, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    subjects: tuple[str, ...] = ()
    taken: tuple[str, ...] = ()
    changes_modules = only_weights = True

    def __repr__(self) -> str:
        rank = sum(len(update.values) for update in self.updates.values())
        failed = f", failed on {len(self.failed)} of its facts" if self.failed else ""
        return f"Edit({self.method!r} on {self.model_name}, layers {self.layers}, rank {rank}{failed})"

    @property
    def layers(self) -> list[int]:
        return sorted(self.updates)

    @property
    def lost(self) -> tuple[str, ...]:
        """The ids of the facts that an earlier edit rewrote successfully, and that fail under this edit."""
        return tuple(name for name in self.failed if name in self.taken)

    def fingerprint(self) -> str:
        """A hash of all that the edit's file holds. `Run` goes by it."""
        hasher = xxhash.xxh3_128(json.dumps(self._about()).encode())
        for name, tensor in sorted(self._tensors().items()):
            hasher.update(name.encode() + tensor.numpy().tobytes())
        return hasher.hexdigest()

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
        if path.exists() and (path.is_dir() or path.stat().st_size):
            try:
                self.load(path)
            except ValueError as error:
                raise ValueError(f"{path} exists and is not an edit. Save to another file.") from error
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(self._tensors(), path, self._about())
        except (OSError, SafetensorError) as error:
            raise ValueError(f"Can't write {path}: {error}") from error
        return path

    def _tensors(self) -> dict[str, Tensor]:
        """The facts are JSON in a tensor of bytes, since a safetensors header has a limit on its size."""
        records = [rewrite.as_record() for rewrite in self.rewrites]
        facts = {"rewrites": records, "subjects": self.subjects, "taken": self.taken}
        return {"facts": as_tensor(json.dumps(facts).encode())} | {
            f"{layer}.{part}": tensor.clone(memory_format=torch.contiguous_format)
            for layer, update in self.updates.items()
            for part in _PARTS
            if (tensor := getattr(update, part)) is not None
        }

    def _about(self) -> dict[str, str]:
        about = {"method": self.method, "model_name": self.model_name, "weights_hash": self.weights_hash}
        return {"ffnmem_edit": FORMAT, "failed": json.dumps(self.failed), **about}

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Edit":
        """Read an edit that `save` wrote, in this release or an earlier one."""
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                about = file.metadata() or {}
                if "ffnmem_edit" not in about:
                    raise ValueError("it holds other tensors.")
                if about["ffnmem_edit"] not in ("1", FORMAT):
                    raise ValueError(f"its format, {about['ffnmem_edit']!r}, needs a newer ffnmem.")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            held = {} if about["ffnmem_edit"] == "1" else json.loads(tensors.pop("facts").numpy().tobytes())
            updates = {
                layer: Update(
                    **{part: tensors[name] for part in _PARTS if (name := f"{layer}.{part}") in tensors}
                )
                for layer in sorted({int(name.partition(".")[0]) for name in tensors})
            }
            subjects = tuple(held.get("subjects", ()))
            if subjects and any(
                u.activations is None or len(u.values) != len(subjects) for u in updates.values()
            ):
                raise ValueError("its subjects and its updates don't fit together.")
            return cls(
                about["method"],
                about["model_name"],
                about["weights_hash"],
                updates,
                failed=tuple(json.loads(about["failed"])),
                rewrites=tuple(map(Rewrite.from_record, held.get("rewrites", ()))),
                subjects=subjects,
                taken=tuple(held.get("taken", ())),
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"Can't read {path} as an edit: {error}") from error


def updated(model: Model, updates: Mapping[int, Update]) -> Any:
    """A context in which the layers' down projections are replaced by copies with the updates added."""
    weights: list[tuple[Tensor, Tensor]] = []
    for layer, update in updates.items():
        change = linear(update.keys.to(model.device), update.values.T.to(model.device))
        weights += model.network.ffns[layer].shifted(update.neurons, change)
    return replacing(weights)


def takes(model: Model, prompts: Sequence[Prompt], updates: Mapping[int, Update]) -> list[bool]:
    """Whether each prompt's answer is the top one under the updates."""
    with updated(model, updates):
        outcomes = run(model, list(map(Variant, prompts)), ranks=True)
        # One pass already shows whether a causal model would write the answer.
        return [own.rank == 1 for own in (as_written(model, prompts, outcomes) if model.masked else outcomes)]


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
