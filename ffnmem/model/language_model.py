"""A loaded model."""

import copy
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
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
from ffnmem.model.scope import current
from ffnmem.model.vocabulary import Vocabulary
from ffnmem.validation import as_list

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
    def n_heads(self) -> int:
        return self.bridge.cfg.n_heads

    @cached_property
    def head_size(self) -> int:
        return matrix(self.network.projection(0, "attn.o")).shape[1] // self.n_heads

    @property
    def end_tokens(self) -> set[int | None]:
        """The tokens with which a causal model ends its text."""
        return {
            self.vocabulary.tokenizer.eos_token_id,
            *as_list(self.network.hf.generation_config.eos_token_id),
        }

    @property
    def in_force(self) -> tuple[Any, ...]:
        """The interventions that `applied` has put in force, apart from those that only replace weights."""
        return tuple(intervention for intervention, _ in current().in_force.get(self.bridge, ()))

    @property
    def hooked(self) -> bool:
        """Whether the user has hooks of their own on the bridge, which no cache key can describe."""
        return self.network.hooked

    @property
    def device(self) -> torch.device:
        return self.values(0).device

    @property
    def dtype(self) -> torch.dtype:
        return self.values(0).dtype

    def values(self, layer: int) -> Float[Tensor, "neuron model"]:
        """Each neuron's value. This is a view of the weights: writing to it changes the model."""
        return matrix(self.network.projection(layer, "mlp.out")).T

    def embeddings(self, ids: Sequence[int]) -> Float[Tensor, "token model"]:
        """The vectors that a passage's `noise` is added to. Gemma's are larger than its weights."""
        with self.network.running():
            return self.bridge.embed(torch.tensor([list(ids)], device=self.device))[0].float()

    def weights_hash(self) -> str:
        """A hash of the checkpoint's weights as they are now. Saved edits hold it: keep it stable."""
        return _hash(_bridged_tensor(self.network.hf, name) for name in self._weight_names)

    def fingerprint(self) -> str:
        """A hash of all that decides the model's results: weights, settings, tokenizer and interventions.

        While the model is `hooked` it is random, so that nothing is ever reused.
        """
        if self.hooked:
            return secrets.token_hex(16)
        settings = self.network.hf.config.to_dict()
        kept = {name: value for name, value in settings.items() if not _INCIDENTAL.fullmatch(name)}
        # The bridge's own parameters, since it computes with copies of a fused attention's three parts.
        parts = [_hash(self.network.hf.parameters()), kept, self.vocabulary.fingerprint]
        parts += [(type(one).__name__, astuple(one)) for one in self.in_force]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    def export(self, folder: str | PathLike[str]) -> Path:
        """Write the current weights to a new or empty folder, as a plain `transformers` checkpoint."""
        folder = Path(folder).expanduser()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder} exists and is not an empty folder. Export to a new one.")
        if self.in_force:
            raise ValueError(
                f"A checkpoint holds weights alone, and a {type(self.in_force[0]).__name__} is applied."
            )
        plain = self._empty_plain_model()
        weights = {name: _bridged_tensor(self.network.hf, name) for name in plain.state_dict()}
        plain.load_state_dict(weights, assign=True)
        try:
            # Written beside the folder and then moved, so that a failure leaves nothing to block a retry.
            folder.mkdir(parents=True, exist_ok=True)
            with quiet_libraries(), tempfile.TemporaryDirectory(dir=folder.resolve().parent) as scratch:
                plain.save_pretrained(scratch)
                self.vocabulary.tokenizer.save_pretrained(scratch)
                for file in Path(scratch).iterdir():
                    shutil.move(file, folder)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"Can't write {folder}: {error}") from error
        return folder

    @cached_property
    def _weight_names(self) -> list[str]:
        return sorted(name for name, _ in self._empty_plain_model().named_parameters())

    def _empty_plain_model(self) -> Any:
        with quiet_libraries(), torch.device("meta"):
            return type(self.network.hf)(copy.deepcopy(self.network.hf.config))


def checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"Expected a model from load_model, not {model!r:.80}.")
    return model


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
