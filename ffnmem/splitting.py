"""How a verb's input splits into chunks, and how the chunks' results merge.

A verb is a function that takes a model as its first argument and returns tables, such as `score` or `verify`.
`Run` calls a verb once on its whole input, unless the verb is declared with `@splits(...)`. A bare
`@splits()` says that the verb treats each fact independently, so `Run` may call it on consecutive pieces of
its second argument and concatenate the tables. The declaration changes nothing about a direct call.

A result is a table, or a dict or dataclass of tables whose other values are plain JSON. A property that is
computed from a dataclass's tables, such as a summary, needs no merging.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import pandas as pd

from ffnmem.units import WITHOUT_ROWS

Arguments = Mapping[str, Any]
"""All of a call's arguments but the model, by name, with the defaults filled in."""

Verb = TypeVar("Verb", bound=Callable[..., Any])


def seed_for(seed: int, *names: object) -> int:
    """A seed that depends only on `seed` and on names such as a fact's id, never on order or chunking."""
    content = json.dumps([int(seed), *map(str, names)]).encode()
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def parts_of(result: Any) -> dict[str, Any]:
    """The values that make up a dict or a dataclass, by name."""
    if isinstance(result, dict):
        return result
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result) if field.init}
    raise ValueError(
        f"A verb must return a DataFrame, or a dict or dataclass of them, not {type(result).__name__}."
    )


def concatenate(results: Sequence[Any], arguments: Arguments | None = None) -> Any:
    """The default merge: tables end to end, also inside a dict or a dataclass, whose other values agree."""
    first = results[0]
    if isinstance(first, pd.DataFrame):
        return _stack(results)
    merged = {}
    for name, value in parts_of(first).items():
        values = [parts_of(result)[name] for result in results]
        if isinstance(value, pd.DataFrame):
            value = _stack(values)
        elif any(other != value for other in values):
            raise ValueError(f"The chunks disagree on {name!r}. Give the verb @splits(merge=...).")
        merged[name] = value
    return type(first)(**merged)


def is_numbered(table: pd.DataFrame) -> bool:
    """Whether the index holds integers under no name, and so no labels."""
    return not any(table.index.names) and pd.api.types.is_integer_dtype(table.index)


def _stack(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)] or [tables[0]]
    stacked = pd.concat(filled, ignore_index=is_numbered(filled[0]))
    # A chunk may have seen only some of a column's categories, or only its missing values.
    for column in stacked:
        dtypes = [table[column].dtype for table in filled if column in table]
        if any(dtype != dtypes[0] for dtype in dtypes):
            categorical = isinstance(dtypes[0], pd.CategoricalDtype)
            stacked[column] = pd.Series(
                stacked[column].tolist(), index=stacked.index, dtype="category" if categorical else None
            )
    stacked.attrs = _merged_attrs([table.attrs for table in tables])
    return stacked


def _merged_attrs(chunks: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """The attributes on which the chunks agree, and the facts that got no row in any chunk's table."""
    merged = {name: value for name, value in chunks[0].items() if all(c.get(name) == value for c in chunks)}
    if lists := [attrs[WITHOUT_ROWS] for attrs in chunks if WITHOUT_ROWS in attrs]:
        merged[WITHOUT_ROWS] = list(dict.fromkeys(chain.from_iterable(lists)))
    return merged


@dataclass(frozen=True)
class Splitting:
    """A verb's rules for being run in chunks.

    over: The argument to split; by default the second. A chunk of a table is some of its rows, and a chunk
        of any other iterable is a list.
    whole: Never split. This is the rule for a verb with no declaration.
    fewest: A chunk holds at least this many items, because the items of a chunk share computation. Chunks
        are smaller only if workers would otherwise stand idle.
    together: Items with equal `together(item)` share a chunk, such as the facts of one relation. Items keep
        their order, so input that is sorted by this key splits best.
    together_if: `together` holds only if `together_if(arguments)`.
    prepare: `prepare(model, arguments)` sees the whole input once and returns the arguments to replace, such
        as `{"controls": arguments["facts"]}` for a default that depends on all the facts.
    stream: The argument is a corpus. It is read a chunk of texts at a time, and `merge` gets two results at
        a time, the first being its own last result, so that memory stays flat.
    part: Called on each chunk in place of the verb, with the verb's arguments, for a partial result.
    merge: `merge(results, arguments)` joins the results of consecutive chunks.
    finish: `finish(model, merged, arguments)` turns merged partial results into the verb's result.
    """

    over: str | None = None
    whole: bool = False
    fewest: int = 1
    together: Callable[[Any], Hashable] | None = None
    together_if: Callable[[Arguments], bool] | None = None
    prepare: Callable[[Any, Arguments], Arguments] | None = None
    stream: bool = False
    part: Callable[..., Any] | None = None
    merge: Callable[[Sequence[Any], Arguments], Any] = concatenate
    finish: Callable[[Any, Any, Arguments], Any] | None = None


def splits(**rules: Any) -> Callable[[Verb], Verb]:
    """Let a `Run` cut a verb's input into chunks: freely, or by the rules of a `Splitting`."""

    def declare(verb: Verb) -> Verb:
        verb.__dict__["splitting"] = Splitting(**rules)
        return verb

    return declare


def splitting_of(verb: Callable[..., Any]) -> Splitting:
    return getattr(verb, "splitting", Splitting(whole=True))
