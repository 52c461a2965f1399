"""One call of a verb, taken apart: its arguments by name, its input as items, and its merge."""

import inspect
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from ffnmem.facts.corpus import read_corpus
from ffnmem.facts.fact import Fact, as_facts
from ffnmem.runs import store
from ffnmem.runs.notices import SKIPPED, Notices, held_back
from ffnmem.splitting import Splitting, splitting_of
from ffnmem.units import for_facts
from ffnmem.validation import NothingToRun


@dataclass(frozen=True)
class Outcome:
    """A chunk's packed result. `seconds` is None when there was nothing to run."""

    content: bytes
    seconds: float | None
    device: str
    notices: Notices
    rows: int = 0


@dataclass(frozen=True)
class Job:
    """A verb, with all its arguments except the model.

    `first` is the name of the parameter that follows the model, and `over` is that of the parameter to split.
    """

    verb: Callable[..., Any]
    arguments: dict[str, Any]
    first: str
    over: str

    @property
    def splitting(self) -> Splitting:
        rules = splitting_of(self.verb)
        apart = rules.together_if is not None and not rules.together_if(self.arguments)
        return replace(rules, together=None) if apart else rules

    def compute(self, model: Any, piece: Any) -> Outcome:
        """Run the verb with `piece` in place of the whole input."""
        options = self.arguments | {self.over: piece}
        start = time.perf_counter()
        with held_back() as notices:
            try:
                result = (self.splitting.part or self.verb)(model, options.pop(self.first), **options)
            except NothingToRun as nothing:
                return Outcome(store.pack(nothing), None, str(model.device), {SKIPPED: str(nothing)})
        rows = len(result) if isinstance(result, pd.DataFrame) else 0
        return Outcome(store.pack(result), time.perf_counter() - start, str(model.device), notices, rows)

    def items(self) -> Iterable[Any]:
        """The input, item by item: a list, unless the input is a stream."""
        value = self.arguments[self.over]
        if self.splitting.stream:
            return read_corpus(value)
        if not self._divisible():
            return [value]
        return list(value.itertuples()) if isinstance(value, pd.DataFrame) else list(value)

    def size(self) -> int:
        """The number of items in an input that is no stream, whether or not it is split."""
        value = self.arguments[self.over]
        return len(value) if isinstance(value, list | tuple | pd.DataFrame) else 1

    def piece(self, start: int, items: list[Any]) -> Any:
        """The items from `start` on, in the form in which the verb takes them."""
        value = self.arguments[self.over]
        if self.splitting.stream:
            return items
        if not self._divisible():
            return value
        return value.iloc[start : start + len(items)] if isinstance(value, pd.DataFrame) else items

    def merge(self, model: Any, results: Iterable[Any]) -> Any:
        rules = self.splitting
        kept: list[Any] = []
        nothing = None
        for result in results:
            if isinstance(result, NothingToRun):
                nothing = result
            elif rules.stream and kept:
                kept = [rules.merge([*kept, result], self.arguments)]
            else:
                kept.append(result)
        if not kept:
            raise nothing or NothingToRun(f"There is nothing in {self.over}.")
        merged = kept[0] if rules.stream or rules.whole else rules.merge(kept, self.arguments)
        units = isinstance(merged, pd.DataFrame) and "fact" in merged and {"neuron", "head"} & {*merged}
        if nothing and units:  # A chunk with no usable prompt has no table on which to list its facts.
            for_facts(merged, (item for item in self.items() if isinstance(item, Fact)))
        return rules.finish(model, merged, self.arguments) if rules.finish else merged

    def identity(self) -> dict[str, Any]:
        """The arguments as they are hashed. A stream that can be read only once is hashed chunk by chunk."""
        once = self.splitting.stream and not isinstance(self.arguments[self.over], Sequence | os.PathLike)
        return dict(sorted((self.arguments | ({self.over: None} if once else {})).items()))

    def _divisible(self) -> bool:
        value = self.arguments[self.over]
        return isinstance(value, list | tuple | pd.DataFrame) and len(value) > 0 and not self.splitting.whole


def make_job(verb: Callable[..., Any], model: Any, values: Sequence[Any], options: dict[str, Any]) -> Job:
    """Bind the arguments of `verb(model, *values, **options)` to names, and run the verb's `prepare` rule."""
    while isinstance(verb, partial) and not verb.args:
        options, verb = verb.keywords | options, verb.func
    try:
        signature = inspect.signature(verb)
        bound = signature.bind(model, *values, **options)
    except TypeError as error:
        raise ValueError(f"Can't call {getattr(verb, '__name__', repr(verb))}: {error}.") from None
    bound.apply_defaults()
    names = [name for name, known in signature.parameters.items() if known.kind is not known.VAR_POSITIONAL]
    if len(bound.args) > len(names):
        raise ValueError("The verb must name its arguments, as in verb(model, facts, **options).")
    arguments = dict(zip(names[1:], bound.args[1:], strict=False)) | bound.kwargs
    rules = splitting_of(verb)
    over = rules.over or names[1]
    for name, value in arguments.items():
        # A generator can be read only once, and every chunk needs it.
        if name == over and rules.stream:
            continue
        if isinstance(value, Iterator) or (name == over and not rules.whole and _is_collection(value)):
            arguments[name] = list(value)
    given = arguments[over]
    if isinstance(given, list) and not rules.stream and any(isinstance(item, Fact) for item in given):
        as_facts(given)  # Two facts with one id could otherwise hide in different chunks.
    if rules.prepare:
        arguments |= rules.prepare(model, arguments)
    return Job(verb, arguments, names[1], over)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | dict | pd.DataFrame)
