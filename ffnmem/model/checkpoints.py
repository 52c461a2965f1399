"""A bridged model's weights under their plain names: their hash, and writing them as a checkpoint."""

import copy
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ffnmem.model.ffn import unwrapped
from ffnmem.model.quiet import quiet_libraries
from ffnmem.model.widening import full_precision, stored

_HASHED_AT_A_TIME = 2**22
_HASHES_KEPT = 16
# A prime below any real model's width, so that a sample with this step meets every row and every column.
_SAMPLE_STEP, _SAMPLED_ABOVE = 509, 2**16


class Checkpoint:
    """The weights as the current scope has them."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self._numbers, self._next = WeakIdKeyDictionary(), count()
        self._hashes: dict[tuple[Any, ...], str] = {}

    def weights_hash(self, *, widened: bool = True) -> str:
        return self._hash([self._tensor(name) for name in self._names[0]], widened)

    def remainder_hash(self) -> str:
        """Of the saved buffers, and of the copies that the bridge makes of a fused projection's parts."""
        named = {id(self._tensor(name)) for name in self._names[0]}
        copies = [weight for weight in self.hf.parameters() if id(weight) not in named]
        return self._hash(copies + [self._tensor(name) for name in self._names[1]])

    def write(self, folder: Path, tokenizer: Any, blocks: Iterable[Any]) -> None:
        with torch.random.fork_rng(devices=[]):
            if not all(map(_parts_match_whole, blocks)):
                raise ValueError(
                    "The bridge's copies of a fused projection have changed, which no checkpoint holds."
                )
        plain = self._empty()
        weights = {name: self._tensor(name).detach() for name in plain.state_dict()}
        plain.load_state_dict(weights, assign=True)
        if plain.can_generate():
            plain.generation_config = copy.deepcopy(self.hf.generation_config)
        widest = max((w.dtype for w in plain.parameters() if w.ndim > 1), key=lambda dtype: dtype.itemsize)
        try:
            # Written beside the folder and then moved, so that a failure leaves nothing to block a retry.
            folder.mkdir(parents=True, exist_ok=True)
            with quiet_libraries(), tempfile.TemporaryDirectory(dir=folder.resolve().parent) as scratch:
                _save(plain, widest, Path(scratch))
                tokenizer.save_pretrained(scratch)
                for file in Path(scratch).iterdir():
                    shutil.move(file, folder)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"Can't write {folder}: {error}") from error

    def _hash(self, weights: Sequence[Tensor], widened: bool = True) -> str:
        """The hash of the numbers in fp32, or else as they are stored. It is kept until a weight changes."""
        stamps = (widened, *map(self._stamp, weights))
        if (found := self._hashes.pop(stamps, None)) is None:
            digest = xxhash.xxh3_128()
            for weight in weights:
                for part in weight.detach().flatten().split(_HASHED_AT_A_TIME):
                    digest.update(_bytes(full_precision(part.cpu()) if widened else part.cpu()))
            found = digest.hexdigest()
        self._hashes = dict([*self._hashes.items(), (stamps, found)][-_HASHES_KEPT:])
        return found

    def _stamp(self, weight: Tensor) -> tuple[int, ...]:
        """A cheap signature that changes when the weight does: its identity, its version and a sample's hash.

        Torch's version counter misses writes through `.data`, so the sample is needed to detect those.
        """
        flat = (
            weight.detach().mT if weight.ndim > 1 and not weight.is_contiguous() else weight.detach()
        ).flatten()
        sample = flat[::_SAMPLE_STEP] if len(flat) > _SAMPLED_ABOVE else flat
        number = self._numbers.setdefault(weight, next(self._next))
        writes = next(self._next) if weight.is_inference() else weight._version
        return number, writes, xxhash.xxh3_64_intdigest(_bytes(sample.cpu()))

    def _tensor(self, name: str) -> Tensor:
        """Follow a plain model's name for a tensor through the bridge's wrappers."""
        found = self.hf
        for part in name.split("."):
            found = getattr(unwrapped(found), part)
        return stored(found)

    @cached_property
    def _names(self) -> tuple[list[str], list[str]]:
        """Those of the parameters, and those of the buffers that a checkpoint holds."""
        plain = self._empty()
        buffers = dict(plain.named_buffers()).keys() & plain.state_dict().keys()
        return sorted(name for name, _ in plain.named_parameters()), sorted(buffers)

    def _empty(self) -> Any:
        with quiet_libraries(), torch.device("meta"):
            return type(self.hf)(copy.deepcopy(self.hf.config))


def _save(plain: Any, dtype: torch.dtype, folder: Path) -> None:
    """The config names the widest `dtype`, so that no loader rounds an edited layer.

    transformers loads generation settings that it refuses to save, such as a temperature without sampling.
    """
    settings = plain.generation_config if plain.can_generate() else None
    if settings is not None:
        plain.generation_config = type(settings)()
    plain.save_pretrained(folder)
    plain.config.dtype = plain.config.get_text_config().dtype = dtype
    plain.config.save_pretrained(folder)
    if settings is not None:
        settings.to_json_file(folder / "generation_config.json")


def _parts_match_whole(block: Any) -> bool:
    for owner, split, names in (
        ("attn", "split_qkv_matrix", "qkv"),
        ("mlp", "split_gate_up_matrix", ("gate", "in")),
    ):
        if (cut := getattr(bridge := block.submodules.get(owner), split, None)) is not None:
            for name, part in zip(names, cut(bridge.original_component), strict=True):
                used = getattr(bridge, name).original_component.parameters()
                if not all(map(torch.equal, used, part.parameters())):
                    return False
    return True


def _bytes(flat: Tensor) -> Any:
    return flat.contiguous().view(torch.uint8).numpy().data
