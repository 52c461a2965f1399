"""One row of a table, with standard column names and with each value kept as the text that was typed."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ffnmem.facts.columns import STAND_INS, Header, column_name

MAX_BYTES = 500_000_000
# Names for short floats in NumPy, pandas, Arrow and `datasets`. As a Python float, their 3.14 would print
# as 3.140000104904175.
_NARROW = {"float32": np.float32, "float": np.float32, "float16": np.float16, "halffloat": np.float16}
_UNSEEN = str.maketrans("\xa0", " ", "\xad\u200b\u200e\u200f\u2060\ufeff")


@dataclass(frozen=True)
class Row:
    """A row's cells as (heading, value), and its place ("facts.csv, row 7") for messages."""

    place: str
    cells: list[tuple[str, Any]]

    @classmethod
    def of(cls, place: str, record: object) -> "Row":
        if isinstance(record, str):
            record = {"text": record}
        elif is_blank(record):
            record = {}
        if not isinstance(record, Mapping):
            raise ValueError(f"{place}: expected a text or a row with named columns, not {record!r:.60}.")
        return cls(place, [(str(heading), value) for heading, value in record.items()])

    def typed(self, types: Mapping[str, Any]) -> "Row":
        """The row with each value decoded by its column's type, such as a class number into its label."""
        return Row(self.place, [(name, _typed(value, types.get(name))) for name, value in self.cells])

    def under(self, header: Header) -> "Row":
        """The row with its headings renamed as the user's `columns=` asks."""
        return Row(self.place, [(new, value) for old, value in self.cells for new in header.read_as(old)])

    @property
    def columns(self) -> set[str]:
        return {column_name(heading) for heading, _ in self.cells}

    @property
    def empty(self) -> bool:
        return all(is_blank(value) for _, value in self.cells)

    def text(self, column: str) -> str | None:
        """The column's text, or None where it is blank or absent."""
        values = {as_text(value, column) for value in self.values(column)}
        if len(values) > 1:
            headings = [heading for heading, _ in self.cells if column_name(heading) == column]
            raise ValueError(f"the columns {headings} all mean {column}, and they differ. Keep one.")
        return next(iter(values), None)

    def items(self, column: str) -> list[Any]:
        """The entries of a column that holds lists, and of its numbered forms such as `paraphrase 2`."""
        return [
            item for value in self.values(column) for item in entries_of(value, column) if not is_blank(item)
        ]

    def values(self, column: str) -> list[Any]:
        cells = [(heading, value) for heading, value in self.cells if column_name(heading) == column]
        proper = [(heading, value) for heading, value in cells if heading.strip().lower() not in STAND_INS]
        return [value for _, value in proper or cells if not is_blank(value)]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Start the message of any error in the block with the file and row that caused it."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{place}: the field {error} is missing.") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{place}: a field isn't laid out as in the published format ({error}).") from error
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


@contextmanager
def readable(name: object, kind: str) -> Iterator[None]:
    """Turn any error of a reading library into a one-line ValueError. The libraries share no error class."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{name} is not a readable {kind}: {error}".partition("\n")[0]) from error


def check_size(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} holds {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB.")


def _typed(value: Any, kind: Any) -> Any:
    if hasattr(kind, "int2str"):  # `datasets` stores a class label as a number, and none as -1.
        return dict(enumerate(kind.names)).get(value)
    if isinstance(value, float):
        return _NARROW.get(str(getattr(kind, "dtype", kind)).lower().removesuffix("[pyarrow]"), float)(value)
    return value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | np.ndarray):
        return not len(value)
    return pd.isna(value) is True


def as_text(value: object, column: str) -> str:
    """Text as it looks, or a number as it is typed: 1984, never 1984.0.

    Pasted text brings separate accents, odd spaces and soft hyphens, which are invisible but change tokens.
    """
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).translate(_UNSEEN).replace("\r\n", "\n").strip()
    if isinstance(value, Integral | Decimal | np.bool_):
        return str(value)
    if isinstance(value, float | np.floating):
        return np.format_float_positional(value, trim="-")
    raise ValueError(f"the {column} is {value!s:.60}, which is not text. Store it as text.")


def entries_of(value: object, column: str) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    text = as_text(value, column)
    if not re.fullmatch(r"""[\[(]\s*(?:["'{].*)?[\])]""", text, re.DOTALL):
        if mark := re.search("[|,;，；、]" if column.endswith("aliases") else "[|]", text):
            raise ValueError(f'"{mark[0]}" may or may not separate the {column}. Write them as ["a", "b"].')
        return text.split("\n")
    # A printed NumPy array, ['a' 'b'], has no commas, so Python would read it as the one text 'ab'.
    if re.search(r"""['"]\s+['"]""", text):
        raise ValueError(f'the list of {column} lacks commas. Write it as ["a", "b"].')
    try:
        return json.loads(text)
    except ValueError:
        try:
            return entries_of(ast.literal_eval(text), column)
        except (ValueError, SyntaxError) as error:
            raise ValueError(f'the list of {column} is broken. Write it as ["a", "b"].') from error
