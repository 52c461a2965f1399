"""Numbers and lists as the reports word them."""

from collections.abc import Iterable
from typing import Any


def spread(row: Any, form: str = ".2f") -> str:
    """A row of `summarise`, as "1.20 (0.81 to 1.73)". An interval of no width is left out."""
    mean, low, high = (row[name] for name in ("mean", "low", "high"))
    return f"{mean:{form}} ({low:{form}} to {high:{form}})" if low < high else f"{mean:{form}}"


def listed(parts: Iterable[str], empty: str = "") -> str:
    """Some phrases as "a, b and c"."""
    *first, last = list(parts) or [empty]
    return f"{', '.join(first)} and {last}" if first else last
