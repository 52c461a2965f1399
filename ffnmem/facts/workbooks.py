"""An Excel workbook's cells, as Excel shows them."""

import re
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from ffnmem.facts.cells import is_blank

_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# `_x` leaves a space as wide as x. Chinese Excel's number formats end in one.
_PLAIN_NUMBER = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)(?:_.)?")


def sheet_rows(path: Path) -> Iterator[tuple[str, list[Any]]]:
    """Every row of the visible sheets, with its sheet's name."""
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            if sheet.sheet_state == "visible":
                yield from ((sheet.title, cells) for cells in _rows(sheet))


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """A cell that is merged downward counts in each of its rows that isn't empty."""
    # openpyxl lists merged cells only if it holds the whole sheet in memory.
    with sheet._get_source() as source:
        ranges = [range_boundaries(found.decode()) for found in _MERGED.findall(source.read())]
    starting: dict[int, list[tuple[int, int]]] = {}
    for left, top, _, bottom in ranges:
        starting.setdefault(top, []).append((left - 1, bottom))

    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    carried: dict[int, tuple[Any, int]] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = dict(enumerate(map(_shown, row)))
        carried |= {column: (cells.get(column), bottom) for column, bottom in starting.get(number, ())}
        if not all(map(is_blank, cells.values())):
            cells |= {column: value for column, (value, bottom) in carried.items() if number <= bottom}
        yield [cells.get(column) for column in range(max(cells, default=-1) + 1)]


def _shown(cell: Any) -> Any:
    """Where what is shown depends on the user's locale, it is not passed off as text."""
    if cell.data_type == "e":
        return ArithmeticError(cell.value)
    if cell.data_type == "b":
        return str(cell.value).upper()
    if cell.data_type != "n" or cell.value is None:
        return cell.value
    if digits := _PLAIN_NUMBER.fullmatch(cell.number_format.partition(";")[0]):
        grouped, whole, decimals, percent = digits.groups("")
        width = len(whole) + len(decimals) + bool(decimals) + bool(percent)
        with localcontext(rounding=ROUND_HALF_UP):
            form = f"0{width}{',' if grouped else ''}.{len(decimals)}{percent or 'f'}"
            return format(Decimal(str(cell.value)), form)
    return cell.value
