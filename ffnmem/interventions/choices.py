"""Options that take one value or several."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import TypeVar

from ffnmem.errors import as_list, check_choice

Name = TypeVar("Name", bound=str)
Layers = int | Iterable[int] | None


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
