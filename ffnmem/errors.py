"""Checks of a caller's options. A user's mistake is a `ValueError` that names the cause."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any


def as_list(values: Any) -> list[Any]:
    """One value or several, as a list. Text counts as one value."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def check_choice(name: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(known)}.")


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


class NothingToRun(ValueError):
    """The model can use none of the prompts given."""
