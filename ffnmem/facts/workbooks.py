"""A workbook's cells, as a spreadsheet program shows them."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import zip_longest
from pathlib import Path
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from ffnmem.facts.cells import check_size, is_blank, readable
from ffnmem.facts.grids import Grid

# `_x` leaves a space as wide as x. Chinese Excel's number formats end in one.
_PLAIN_NUMBER = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)(?:_.)?")


def sheets(path: Path) -> Iterator[Grid]:
    """The visible sheets. calamine gives values and merged cells, and openpyxl formulas and formats."""
    import openpyxl  # slow to import

    with readable(path, "workbook"), ExitStack() as stack:
        parts = stack.enter_context(zipfile.ZipFile(path)) if zipfile.is_zipfile(path) else None
        check_size("unpacked, it", sum(part.file_size for part in parts.infolist()) if parts else 0)
        names = parts.namelist() if parts else []
        ods, xlsx = "content.xml" in names, "xl/workbook.xml" in names
        if parts and ods and re.search(rb'rows-spanned="(?!1")', parts.read("content.xml")):
            raise ValueError("cells merged downward can't be read from .ods. Save it as .xlsx.")
        book = stack.enter_context(CalamineWorkbook.from_filelike(stack.enter_context(path.open("rb"))))
        if xlsx:
            styled = openpyxl.load_workbook(stack.enter_context(path.open("rb")), read_only=True)
            stack.enter_context(closing(styled))
        for about in book.sheets_metadata:
            if (about.typ, about.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                sheet = book.get_sheet_by_name(about.name, load_merged_cells=not ods)
                rows = _rows(
                    sheet, styled[about.name] if xlsx else None, () if ods else sheet.merged_cell_ranges
                )
                yield f", sheet {about.name}", enumerate(rows, 1)


def _rows(sheet: CalamineSheet, styled: Any, merged: Any) -> list[list[Any]]:
    """A cell that is merged downward counts in each of its rows that isn't empty."""
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    if styled:
        styled.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    pairs = zip_longest(values, styled.iter_rows() if styled else (), fillvalue=())
    rows = [[_shown(*cell) for cell in zip_longest(*pair)] for pair in pairs]
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and not all(map(is_blank, row)):
                row[left] = rows[top][left]
    return rows


def _shown(value: Any, cell: Any) -> Any:
    """A cell as Excel shows it. If that is unknown, returns an error to raise should its column be used."""
    # Programs that write formulas without computing them store nothing, or 0.
    if cell and cell.data_type == "f" and value in (None, 0):
        return ValueError("a formula whose stored value is missing or 0")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value
    if cell is None:
        return ValueError(f"{value} in a number format that only .xlsx shows") if value % 1 else value
    if digits := _PLAIN_NUMBER.fullmatch(cell.number_format.partition(";")[0]):
        grouped, whole, decimals, percent = digits.groups("")
        width = len(whole) + len(decimals) + bool(decimals) + bool(percent)
        with localcontext(rounding=ROUND_HALF_UP):
            form = f"0{width}{',' if grouped else ''}.{len(decimals)}{percent or 'f'}"
            return format(Decimal(str(value)), form)
    return value
