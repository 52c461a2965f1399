"""What a dask worker does: load the model once, make sure that it is the same one, and compute chunks."""

import os
import pickle
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ffnmem
from ffnmem.runs import source
from ffnmem.runs.installation import versions
from ffnmem.runs.job import Outcome
from ffnmem.runs.parcels import Parcel

_models: dict[str, Any] = {}
# A model's hooks belong to one call at a time, however many threads the worker has.
_turn = threading.Lock()


class ModelMissing(ValueError):
    """The worker can't get the same weights by itself."""


@dataclass(frozen=True)
class Order:
    """A pickled job, and the model and software that it must be computed with.

    A local worker is given the `working_folder`, and one that lacks the model is sent its `weights`.
    """

    job: bytes
    name: str
    fingerprint: str
    recipe: dict[str, Any]
    software: dict[str, str]
    working_folder: Path | None
    in_force: tuple[Any, ...]
    weights: Parcel | None = None

    @classmethod
    def of(cls, model: Any, job: bytes, *, local: bool) -> Self:
        if model.hooked:
            raise ValueError("Your own hooks on the bridge can't be sent to workers. Use a Run without them.")
        on_cpu = local and model.device.type == "cpu"
        recipe = model.recipe | {"dtype": str(model.dtype), "device": "cpu" if on_cpu else None}
        if not Path(recipe["source"] or "").is_dir():
            recipe["revision"] = model.revision
        folder = Path.cwd() if local else None
        return cls(job, model.name, model.fingerprint(), recipe, _software(), folder, model.in_force)


def compute(order: Order, piece: bytes) -> Outcome:
    for name, found in _software().items():
        if found != (wanted := order.software.get(name)):
            raise ValueError(f"A worker has {name} {found}, not {wanted}. Install the same on every machine.")
    with _turn:
        if order.working_folder:
            os.chdir(order.working_folder)
        if order.fingerprint not in _models:
            _models.clear()
            _models[order.fingerprint] = _load(order)
        model = _models[order.fingerprint]
        model.name = order.name
        with ffnmem.applied(model, order.in_force):
            return pickle.loads(order.job).compute(model, pickle.loads(piece))


def _software() -> dict[str, str]:
    """What a worker must share with the script. A build, such as CUDA's, and Python's patch may differ."""
    releases = {name: version.partition("+")[0] for name, version in versions().items()}
    return {"ffnmem": source.IMPORTED[:12]} | releases | {"python": releases["python"].rpartition(".")[0]}


def _load(order: Order) -> Any:
    import torch

    if "FFNMEM_THREADS" in os.environ:
        torch.set_num_threads(int(os.environ["FFNMEM_THREADS"]))
    sent: dict[str, Any] = {"source": order.weights.fetch()} if order.weights else {}
    try:
        model = ffnmem.load_model(**order.recipe | sent)
    except ValueError as error:
        # torch's allocator and mmap raise no class of their own on a CPU.
        if isinstance(error.__cause__, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
            error
        ):
            raise ValueError(
                f"A worker ran out of memory loading {order.name}. Use fewer workers, or give each more."
            ) from None
        raise ModelMissing(f"A worker can't load the model. {error}") from None
    with ffnmem.applied(model, order.in_force):
        if model.fingerprint() != order.fingerprint:
            raise ModelMissing("A worker's copy of the model differs from the script's.")
    return model
