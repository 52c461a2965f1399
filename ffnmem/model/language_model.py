"""A loaded model."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from ffnmem.model.checkpoints import Checkpoint
from ffnmem.model.network import Network
from ffnmem.model.scope import current
from ffnmem.model.vocabulary import Vocabulary
from ffnmem.validation import as_list

Assumption = Literal["dense", "parts", "noise", "cuts", "generation", "gating"]

# Settings that say where or how a model was loaded, and not what it computes.
_INCIDENTAL = re.compile("_.*|transformers_version|architectures|dtype|output_.*|pad_token_id|use_cache")


@dataclass(eq=False, repr=False)
class Model:
    """A transformer that `load_model` has checked.

    `memory` is the budget in bytes for a call's working tensors, beside the weights and the results.

    Three flags say which of the engine's shortcuts are valid for this model. With `shares_prefix`, a changed
    run can reuse the unchanged run's positions before its first change. With `shares_layers`, it can reuse
    the layers below that change. With `shares_rows`, several inputs can be packed into one row of a batch.

    Some functions assume a property of the model, such as having dense FFNs. `refusals` maps each assumption
    that this model breaks to the reason, and `require` raises an error that gives the reason.
    """

    network: Network
    vocabulary: Vocabulary
    name: str
    revision: str | None
    recipe: dict[str, Any]
    memory: int
    shares_prefix: bool = False
    shares_layers: bool = False
    shares_rows: bool = False
    refusals: dict[Assumption, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        kind = "masked" if self.masked else "causal"
        experts = f", {self.n_experts} experts" if self.n_experts else ""
        return f"Model({self.name!r}, {kind}, {self.n_layers} layers × {self.n_neurons} neurons{experts})"

    def require(self, assumption: Assumption, verb: str) -> None:
        if assumption in self.refusals:
            raise ValueError(f"{verb} is refused for {self.name}: {self.refusals[assumption]}.")

    @property
    def bridge(self) -> Any:
        return self.network.bridge

    @property
    def masked(self) -> bool:
        return self.network.masked

    @property
    def n_layers(self) -> int:
        return len(self.network.blocks)

    @property
    def n_neurons(self) -> int:
        """Neurons in the widest layer, those of all its experts together."""
        return self.network.n_neurons

    @property
    def n_experts(self) -> int:
        """Routed experts in a layer that has them. A dense model has 0."""
        return self.network.n_experts

    @cached_property
    def d_model(self) -> int:
        return self.network.ffns[0].all_values()[0].shape[1]

    @cached_property
    def n_logits(self) -> int:
        return self.network.hf.config.get_text_config().vocab_size

    @property
    def n_heads(self) -> int:
        return self.network.n_heads

    @property
    def head_size(self) -> int:
        return self.network.head_size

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
        """Where inputs and results are. A spread model has blocks on other devices too."""
        return self.network.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """What the weights are stored in. An edit or an adapter may have made some of them fp32."""
        dtypes = (weight.dtype for ffn in self.network.ffns for weight in ffn.value_weights)
        return max(dtypes, key=lambda dtype: dtype.itemsize)

    @property
    def arithmetic(self) -> torch.dtype:
        """What is computed in: fp32, unless the weights are wider."""
        return torch.promote_types(self.network.embedding.weight.dtype, torch.float32)

    def values(self, layer: int, neurons: Any = None) -> Float[Tensor, "neuron model"]:
        """Each neuron's value. In a dense layer this is a view of the weights: a write changes the model.

        Given the numbers of some `neurons`, it is a copy of theirs, on `device` and in `arithmetic`.
        """
        ffn = self.network.ffns[layer]
        if neurons is not None:
            return ffn.values(torch.as_tensor(neurons, dtype=torch.long)).to(self.device)
        return torch.cat(ffn.all_values()) if ffn.n_experts else ffn.all_values()[0]

    def embeddings(self, ids: Sequence[int]) -> Float[Tensor, "token model"]:
        """The vectors that a passage's `noise` is added to. Gemma's are larger than its weights."""
        with self.network.running():
            return self.bridge.embed(torch.tensor([list(ids)], device=self.device))[0].float()

    def weights_hash(self, *, widened: bool = True) -> str:
        """A hash of the checkpoint's weights as they are now. Saved edits hold it: keep it stable."""
        return self._checkpoint.weights_hash(widened=widened)

    def fingerprint(self) -> str:
        """A hash of all that decides the model's results: weights, settings, tokenizer and interventions.

        While the model is `hooked` it is random, so that nothing is ever reused.
        """
        if self.hooked:
            return secrets.token_hex(16)
        kept = _essential(self.network.hf.config.to_dict())
        parts = [self.weights_hash(), self._checkpoint.remainder_hash(), kept, self.vocabulary.fingerprint]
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
        self._checkpoint.write(folder, self.vocabulary.tokenizer, self.network.blocks)
        return folder

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.network.hf)


def checked(model: Model) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"Expected a model from load_model, not {model!r:.80}.")
    return model


def _essential(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        str(name): _essential(one) for name, one in settings.items() if not _INCIDENTAL.fullmatch(str(name))
    }
