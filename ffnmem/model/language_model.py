"""A loaded model."""

import copy
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import xxhash
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor

from ffnmem.model.kernels import matrix
from ffnmem.model.network import Network
from ffnmem.model.quiet import quiet_libraries
from ffnmem.model.vocabulary import Vocabulary

# Settings that say where or how a model was loaded, and not what it computes.
_INCIDENTAL = re.compile("_.*|transformers_version|architectures|dtype|output_.*|pad_token_id|use_cache")


@dataclass(eq=False, repr=False)
class Model:
    """A transformer that `load_model` has checked.

    `memory` is the budget in bytes for a call's working tensors, beside the weights and the results.
    `shares_prefix` says whether variants of a prompt can reuse the positions before their first change.
    """

    network: Network
    vocabulary: Vocabulary
    name: str
    revision: str | None
    recipe: dict[str, Any]
    memory: int
    shares_prefix: bool = False

    def __repr__(self) -> str:
        kind = "masked" if self.masked else "causal"
        return f"Model({self.name!r}, {kind}, {self.n_layers} layers × {self.n_neurons} neurons)"

    @property
    def bridge(self) -> Any:
        return self.network.bridge

    @property
    def masked(self) -> bool:
        return self.network.masked

    @property
    def n_layers(self) -> int:
        return len(self.network.blocks)

    @cached_property
    def n_neurons(self) -> int:
        """Neurons in each layer."""
        return len(self.values(0))

    @cached_property
    def d_model(self) -> int:
        return self.values(0).shape[1]

    @property
    def device(self) -> torch.device:
        return self.values(0).device

    @property
    def dtype(self) -> torch.dtype:
        return self.values(0).dtype

    def values(self, layer: int) -> Float[Tensor, "neuron model"]:
        """Each neuron's value. This is a view of the weights: writing to it changes the model."""
        return matrix(self.network.projection(layer, "mlp.out")).T

    def weights_hash(self) -> str:
        """A hash of the checkpoint's weights as they are now. Saved edits hold it: keep it stable."""
        return _hash(_bridged_tensor(self.network.hf, name) for name in self._weight_names)

    def fingerprint(self) -> str:
        """A hash of all that decides the model's results: weights, configuration and tokenizer."""
        settings = self.network.hf.config.to_dict()
        kept = {name: value for name, value in settings.items() if not _INCIDENTAL.fullmatch(name)}
        # The bridge's own parameters, since it computes with copies of a fused attention's three parts.
        parts = [_hash(self.network.hf.parameters()), kept, self.vocabulary.fingerprint]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    def export(self, folder: str | PathLike[str]) -> Path:
        """Write the current weights to a new or empty folder, as a plain `transformers` checkpoint."""
        folder = Path(folder).expanduser()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder} exists and is not an empty folder. Export to a new one.")
        plain = self._empty_plain_model()
        weights = {name: _bridged_tensor(self.network.hf, name) for name in plain.state_dict()}
        plain.load_state_dict(weights, assign=True)
        try:
            with quiet_libraries():
                plain.save_pretrained(folder)
                self.vocabulary.tokenizer.save_pretrained(folder)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"Can't write {folder}: {error}") from error
        return folder

    @cached_property
    def _weight_names(self) -> list[str]:
        return sorted(name for name, _ in self._empty_plain_model().named_parameters())

    def _empty_plain_model(self) -> Any:
        with quiet_libraries(), torch.device("meta"):
            return type(self.network.hf)(copy.deepcopy(self.network.hf.config))


def _hash(weights: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for weight in weights:
        digest.update(weight.detach().flatten().contiguous().cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _bridged_tensor(module: Any, name: str) -> Tensor:
    """Follow a plain model's name for a tensor through the bridge's wrappers."""
    for part in name.split("."):
        module = getattr(getattr(module, "original_component", module), part)
    return module.detach()
