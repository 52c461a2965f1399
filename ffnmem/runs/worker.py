"""What a dask worker does: load the model once, make sure that it is the same one, and compute chunks."""

import os
import pickle
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from distributed import WorkerPlugin, get_worker

import ffnmem
from ffnmem.runs.job import Outcome
from ffnmem.runs.keys import code_digest

_models: dict[str, Any] = {}
# A model's hooks belong to one call at a time, however many threads the worker has.
_turn = threading.Lock()


class ModelMissing(ValueError):
    """The worker can't get the same weights by itself."""


@dataclass(frozen=True)
class Order:
    """A pickled job, and the model and code that it must be computed with."""

    job: bytes
    name: str
    fingerprint: str
    recipe: dict[str, Any]
    code: str

    @classmethod
    def of(cls, model: Any, job: bytes, *, on_cpu: bool) -> Self:
        recipe = model.recipe | {"dtype": str(model.dtype), "device": "cpu" if on_cpu else None}
        if not Path(recipe["source"] or "").is_dir():
            recipe["revision"] = model.revision
        return cls(job, model.name, model.fingerprint(), recipe, code_digest())


class Checkpoint(WorkerPlugin):
    """Puts an exported model's files on each worker's own disk."""

    def __init__(self, fingerprint: str, files: dict[str, bytes]) -> None:
        self.fingerprint, self.files = fingerprint, files
        self.name = f"ffnmem-{fingerprint}-{os.urandom(4).hex()}"

    def setup(self, worker: Any) -> None:
        folder = Path(worker.local_directory, self.name)
        folder.mkdir()
        while self.files:
            name, content = self.files.popitem()
            (folder / name).write_bytes(content)

    def teardown(self, worker: Any) -> None:
        shutil.rmtree(Path(worker.local_directory, self.name), ignore_errors=True)


def compute(order: Order, piece: bytes) -> Outcome:
    if order.code != code_digest():
        raise ValueError("A worker has another ffnmem. Install the same commit on every machine.")
    with _turn:
        if order.fingerprint not in _models:
            _models.clear()
            _models[order.fingerprint] = _load(order)
        return pickle.loads(order.job).compute(_models[order.fingerprint], pickle.loads(piece))


def _load(order: Order) -> Any:
    import torch

    if "FFNMEM_THREADS" in os.environ:
        torch.set_num_threads(int(os.environ["FFNMEM_THREADS"]))
    worker = get_worker()
    sent = [name for name in worker.plugins if name.startswith(f"ffnmem-{order.fingerprint}")]
    recipe = dict(order.recipe)
    if sent:
        recipe["source"] = Path(worker.local_directory, sent[0])
    try:
        model = ffnmem.load_model(**recipe)
    except ValueError as error:
        raise ModelMissing(f"A worker can't load the model. {error}") from None
    if model.fingerprint() != order.fingerprint:
        raise ModelMissing(
            "A worker's copy of the model differs. Install the same packages on every machine."
        )
    model.name = order.name
    return model
