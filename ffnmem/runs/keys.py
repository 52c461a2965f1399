"""Hashes for cache keys. A hash covers all that a value refers to, and is the same in every process."""

import os
import sys
import uuid
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import pandas as pd
import xxhash

from ffnmem.facts.fact import Fact
from ffnmem.runs.installation import is_own, own_code_by_value, version_of
from ffnmem.runs.paths import named_path, path_digest

UNHASHABLE = "once_"
# A dataclass's docstring shows addresses, and the submodules are whichever happen to be imported.
_INCIDENTAL = {"__doc__", "__firstlineno__", "__slotnames__", "_cloudpickle_submodules"}
_CODE = ("code", "names", "varnames", "freevars", "argcount", "flags", "exceptiontable")


def digest(value: object) -> str:
    """A value that can't be pickled gets a new hash each time, so that nothing is reused on its account."""
    with own_code_by_value(), suppress(Exception):  # An object's own __reduce__ may raise anything.
        return _hash(value)
    return UNHASHABLE + uuid.uuid4().hex[:16]


def _hash(value: object) -> str:
    hasher = xxhash.xxh3_64()
    _Canonical(SimpleNamespace(write=hasher.update)).dump(value)
    return hasher.hexdigest()


class _Canonical(cloudpickle.Pickler):
    """A pickle that is never loaded. It holds content, and no address, line number or order of a set."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, protocol=4)
        self.fast = True  # Equal values are written alike, whether or not they are one object.
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> object:
        """What stands for a value whose own pickle says too little or too much, or else None."""
        if isinstance(value, str | os.PathLike):
            return (path := named_path(value)) and f"{value!r} {path_digest(path)}"
        if isinstance(value, set | frozenset):
            return sorted(map(_hash, value))
        if type(value) is Fact:
            return repr(value)
        if isinstance(value, CodeType):
            return value.co_consts, repr([getattr(value, f"co_{part}") for part in _CODE])
        if not hasattr(value, "__dict__"):
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return _content(value)

    def reducer_override(self, value: Any) -> Any:
        """Functions and classes: a library's by name and version, and the user's as cloudpickle has them."""
        if not isinstance(value, type | FunctionType) or value is tuple:
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) == 2:
            return tuple, (f"{value.__module__}:{value.__qualname__} {version_of(value.__module__)}",)
        members = {
            name: member for part in reduced[2] for name, member in part.items() if name not in _INCIDENTAL
        }
        # The last two arguments that make a class hold a random id.
        return tuple, (reduced[1][:-2] if isinstance(value, type) else value.__code__, members)


def _content(value: Any) -> object:
    if isinstance(value, ModuleType):
        members = {name: member for name, member in vars(value).items() if not name.startswith("__")}
        return members if is_own(value) else f"{value.__name__} {version_of(value.__name__)}"
    if callable(getattr(type(value), "fingerprint", None)):
        return [value.fingerprint()]
    if isinstance(value, pd.DataFrame):
        columns = value.reset_index(allow_duplicates=True).items()
        return [value.attrs, list(value.columns.names), *((name, _cells(column)) for name, column in columns)]
    if isinstance(value, pd.Series):
        return [value.to_frame()]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        content = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return str(value.dtype), value.shape, content.numpy()
    if isinstance(value, cached_property):
        return [value.func]
    if "__wrapped__" in vars(value) and not isinstance(value, FunctionType):
        return [value.__wrapped__]  # `functools.cache` pickles by name.
    return None


def _cells(column: pd.Series) -> object:
    if column.dtype in ("str", "category"):
        coded = pd.Categorical(column)
        return str(column.dtype), coded.codes, list(coded.categories), coded.ordered
    return str(column.dtype), column.to_numpy()
