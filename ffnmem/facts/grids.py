"""Tables that are a grid of cells under a header: delimited text, Markdown and a workbook's sheets."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Any

from ffnmem.facts.cells import Row, is_blank
from ffnmem.facts.columns import Header
from ffnmem.facts.text_files import TextFile, suffix

HEADER_ROWS = 50
_RULE = re.compile(r"[\s|+:]*([-=][\s|+:]*){2,}")

# A grid of cells: its name for messages, such as ", sheet Notes", and its numbered rows.
Grid = tuple[str, Iterable[tuple[int, list[Any]]]]


def grid_rows(path: Path, grids: Iterable[Grid], header: Header) -> Iterator[Row]:
    """The rows under the header of each grid that has one."""
    found = False
    others: dict[str, list[Any]] = {}
    for name, rows in grids:
        headings: list[Any] = []
        for count, (number, cells) in enumerate(rows):
            # Skip repeats of the header, which come from joined files and from merged header cells.
            if header.fits(cells) and (not headings or cells == headings or len(header.accepted[0]) > 1):
                headings = [new or old or "" for new, old in zip_longest(cells, headings)]
                width = max(at for at, heading in enumerate(headings, 1) if not is_blank(heading))
                found = True
                others.pop(name, None)
            elif headings and not all(map(is_blank, cells[width:])):
                raise ValueError(
                    f"{path}{name}, row {number}: it has more cells than the header's {width}. "
                    "Name the extra column, or put text that holds a separator in quotes."
                )
            elif headings:
                yield Row(f"{path}{name}, row {number}", list(zip_longest(map(str, headings), cells[:width])))
            elif count >= HEADER_ROWS:
                break
            elif any(cells) and len(others.get(name, ())) < 2:
                others[name] = list(filter(None, cells))
    if not found:
        widest = max([[], *others.values()], key=len)
        raise ValueError(f"{path}: {header.missing(widest)}")
    if others:
        logging.getLogger("ffnmem").warning("%s: left out for lack of the header%s.", path, "".join(others))


def text_grids(file: TextFile, header: Header) -> Iterator[Grid]:
    """The separator is the first that makes a header of a line, or else the first that splits a line."""
    csv.field_size_limit(2**31 - 1)
    top = list(islice(file.lines(), HEADER_ROWS))
    marks = ",\t;|，" if suffix(file.path) == ".csv" else "\t,;|，"
    splits = [
        (not header.fits(cells) and 1 + (sum(map(bool, cells)) < 2), start, order)
        for start, line in enumerate(top)
        for order, mark in enumerate(marks)
        for cells in csv.reader([line], delimiter=mark, skipinitialspace=True)
    ]
    _, start, order = min(splits, default=(0, 0, 0))
    if suffix(file.path) == ".md" or (
        marks[order] == "|" and any(map(_RULE.fullmatch, top[start + 1 :][:1]))
    ):
        return _markdown(file)
    # Tabs need no quoting, so in many TSV files a quotation mark is just a character of the text.
    if marks[order] == "\t" and '"' not in "".join(top[start:])[:1] and not _well_quoted(file, start):
        return iter([("", _split(file, start, delimiter="\t", quoting=csv.QUOTE_NONE))])
    return iter([("", _split(file, start, delimiter=marks[order]))])


def _split(file: TextFile, start: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    number, lines = start, islice(file.lines(), start, None)
    try:
        for cells in csv.reader(lines, skipinitialspace=True, strict=True, **dialect):
            number += 1
            if cells != ["```"]:  # A table pasted from a chat ends in a code fence.
                yield number, cells
    except csv.Error as error:
        raise ValueError(
            f"{file.path}, row {number + 1}: a quotation mark is out of place ({error}). "
            "Put the whole cell in quotes and double those inside it."
        ) from error


def _well_quoted(file: TextFile, start: int) -> bool:
    try:
        return all(_split(file, start, delimiter="\t"))
    except ValueError:
        return False


def _markdown(file: TextFile) -> Iterator[Grid]:
    """Each run of lines with bars is a table. Bold and code marks go, and <br> is a line break."""
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if not _RULE.fullmatch(line))
    tables = (table for barred, table in groupby(lines, lambda line: "|" in line[1]) if barred)
    for count, table in enumerate(tables, 1):
        yield f", table {count}", [(number, _cells(line)) for number, line in table]


def _cells(line: str) -> list[str]:
    plain = re.sub(r"<br ?/?>", "\n", re.sub(r"(\*\*|`)([^|]+?)\1", r"\2", line.strip().removeprefix("|")))
    return [re.sub(r"\\([|*_\[\]])", r"\1", cell).strip() for cell in re.split(r"(?<!\\)\|", plain)]
