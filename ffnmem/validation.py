"""Checks of a caller's options. A user's mistake is a `ValueError` that names the cause."""

from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Integral
from typing import Any, TypeVar

Name = TypeVar("Name", bound=str)
Item = TypeVar("Item")
Layers = int | Iterable[int] | None

MOST_ROWS = 100_000_000
# Of noise samples, random sets, integration points and shuffles: far more than any method needs.
MOST_REPEATS = 100_000


def as_list(values: Any) -> list[Any]:
    """One value or several, as a list. Text counts as one value."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def usable(items: Sequence[Item], check: Callable[[Item], object], noun: str) -> tuple[list[Item], list[str]]:
    """The items that pass the check, and a note on the rest. One bad item shouldn't stop thousands."""
    passed, reasons = [], []
    for item in items:
        try:
            check(item)
            passed.append(item)
        except ValueError as error:
            reasons.append(str(error))
    if not passed:
        raise ValueError(f"The model can take none of the {noun}. {reasons[0]}")
    left_out = f"{len(reasons):,} of {len(items):,} {noun} were left out because the model can't take them."
    return passed, [f"{left_out} The first: {reason}" for reason in reasons[:1]]


def check_choice(name: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(known)}.")


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_repeats(name: str, value: Any, *, minimum: int = 1) -> None:
    check_count(name, value, minimum=minimum)
    if value > MOST_REPEATS:
        raise ValueError(f"{name} is {value:,}, and the limit is {MOST_REPEATS:,}.")


def check_result(rows: int) -> None:
    """Refuse a table that would exhaust memory, before it is computed."""
    if rows > MOST_ROWS:
        raise ValueError(
            f"The result would have about {rows:,} rows, and the limit is {MOST_ROWS:,}. "
            "Lower top_k, or call with fewer facts at a time and reduce each result."
        )


class NothingToRun(ValueError):
    """The model can use none of the prompts given."""


def chosen(name: str, values: Name | Iterable[Name], known: Collection[Name]) -> list[Name]:
    """The distinct names in the order given, each one of `known`."""
    listed = as_list(values)
    if not listed:
        raise ValueError(f"No {name} was given. Choose from: {', '.join(known)}.")
    for value in listed:
        check_choice(name, value, known)
    return list(dict.fromkeys(listed))


def indices(name: str, values: int | Iterable[int], count: int) -> list[int]:
    """The distinct whole numbers in rising order, each from 0 to `count` − 1."""
    listed = as_list(values)
    if not listed:
        raise ValueError(f"No {name} was given.")
    for value in listed:
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < count:
            raise ValueError(f"A {name} must be a whole number from 0 to {count - 1}, not {value!r}.")
    return sorted(set(map(int, listed)))


def layers_or_all(layers: Layers, n_layers: int) -> list[int]:
    return indices("layer", range(n_layers) if layers is None else layers, n_layers)
