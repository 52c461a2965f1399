"""Hashes of what a result depends on. They follow content, so they agree across processes and machines."""

import dataclasses
import dis
import os
import pickle
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from ffnmem.facts.fact import Fact

_SCALARS = (str, bytes, int, float, type(None), os.PathLike, range)
_DATA = (*_SCALARS, tuple, list, dict, Set, pd.DataFrame, pd.Series, np.ndarray, np.generic)
_MUTATORS = {"append", "extend", "add", "update", "pop", "setdefault"}


def digest(value: object) -> str:
    hasher = xxhash.xxh3_64()
    for piece in _pieces(value, ()):
        hasher.update(piece if isinstance(piece, bytes) else piece.encode(errors="surrogatepass"))
        hasher.update(b"\0")
    return hasher.hexdigest()


def file_digest(path: Path) -> str:
    """The hash of a file's content, or of the contents of all the files in a folder."""
    hasher = xxhash.xxh3_64()
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


@cache
def code_digest() -> str:
    """The hash of the package's code and data, less the figures and pages, which compute no table.

    An install from git changes more often than its version does.
    """
    package = Path(__file__).parents[1]
    paths = [*package.rglob("*.py"), *package.glob("facts/data/[!.]*")]
    return digest(sorted(path.read_text("utf-8") for path in paths if path.parent != package / "plot"))


def _pieces(value: Any, callers: tuple[FunctionType, ...]) -> Iterator[str | bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, np.generic):
        yield repr(value.item())
    elif isinstance(value, (*_SCALARS, Fact)):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, Set):
        yield from sorted(map(digest, value))
    elif isinstance(value, FunctionType):
        if value not in callers:
            yield from _pieces(_behaviour(value), (*callers, value))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}"
        for member in value:
            yield from _pieces(member, callers)
    else:
        yield from _pieces([type(value).__name__, _content(value)], callers)


def _content(value: Any) -> object:
    if isinstance(value, pd.DataFrame):
        columns = value.reset_index(allow_duplicates=True).items()
        return [value.attrs, *((name, column.to_numpy()) for name, column in columns)]
    if isinstance(value, pd.Series):
        return value.to_frame()
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if callable(getattr(value, "fingerprint", None)):
        return value.fingerprint()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if hasattr(value, "__wrapped__"):
        return value.__wrapped__
    if hasattr(value, "tolist"):
        return value.tolist()
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ValueError(
            f"A {type(value).__name__} can't be hashed, so a verb in a run can't take it as an option, "
            "nor use it from outside. Give the verb plain values."
        ) from error


def _behaviour(function: FunctionType) -> list[object]:
    """A function's code, with the data and the functions that it takes from its closure and its module."""
    code = function.__code__
    identity: list[object] = [function.__module__, function.__qualname__, code]
    if (function.__module__ or "").partition(".")[0] == "ffnmem":
        return identity  # `code_digest` stands for the rest, which includes caches.
    closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
    scope = dict(function.__globals__)
    for name, cell in closure:
        with suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents
    read, changed = _names(code)
    for name in sorted((read - changed) & scope.keys()):
        value = scope[name]
        if isinstance(value, FunctionType):
            if value.__module__ == function.__module__ or name in code.co_freevars:
                identity.append((name, value))
        elif isinstance(value, _DATA) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            identity.append((name, value))
    return [*identity, function.__defaults__, function.__kwdefaults__]


def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The outer names that code reads, and those it changes: a counter or a cache is no input."""
    read, changed = set(), set()
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            changed.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            read.add(step.argval)
            method, item = steps[index + 1], steps[min(index + 2, len(steps) - 1)]
            if (method.opname in ("LOAD_ATTR", "LOAD_METHOD") and method.argval in _MUTATORS) or (
                item.opname == "STORE_SUBSCR" or (item.opname, item.arg) == ("COPY", 2)
            ):
                changed.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_read, inner_changed = _names(inner)
            read, changed = read | inner_read, changed | inner_changed
    return read, changed
