"""Results that take long to compute and depend on the model alone, kept in the user's cache folder."""

import json
import logging
import os
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

import ffnmem
from ffnmem.model.language_model import Model


def cache_folder() -> Path:
    """`$FFNMEM_CACHE`, or else `ffnmem` in the user's cache folder."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("FFNMEM_CACHE") or shared / "ffnmem").expanduser()


class DiskCache:
    """Tensors by name and by the inputs that they came from, for the model as it is now."""

    def __init__(self, model: Model) -> None:
        self.model, self._fingerprint = model, model.fingerprint()

    def recall(self, name: str, inputs: object) -> Tensor | None:
        """The tensor, if it is there and whole. It is stored under its own checksum."""
        try:
            stored = load_file(self._path(name, inputs)).items()
        except (OSError, SafetensorError):
            return None
        return next((kept.clone() for checksum, kept in stored if checksum == _checksum(kept)), None)

    def keep(self, name: str, inputs: object, tensor: Tensor) -> Tensor:
        """safetensors writes a temporary file and renames it, so no reader meets half a file."""
        path = self._path(name, inputs)
        try:
            if not self.model.hooked:
                path.parent.mkdir(parents=True, exist_ok=True)
                save_file({_checksum(tensor): tensor.contiguous()}, path)
        except (OSError, SafetensorError) as error:
            logging.getLogger("ffnmem").warning(
                "Can't cache in %s, so this work will be done again: %s", path.parent, error
            )
        return tensor

    def _path(self, name: str, inputs: object) -> Path:
        key = xxhash.xxh3_128_hexdigest(json.dumps([ffnmem.__version__, self._fingerprint, inputs]).encode())
        return cache_folder() / f"{key}-{name}.safetensors"


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.contiguous().numpy().data)
