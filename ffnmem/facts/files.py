"""Stream the lines of a text file and the rows of a table file, however they were saved."""

import csv
import json
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from ffnmem.facts.cells import Row, column_name, is_blank
from ffnmem.facts.entry import EMPTY, Dropped

MAX_BYTES = 500_000_000
MAX_ROWS = 1_000_000
HEADER_ROWS = 50
_SAMPLE_BYTES = 1 << 23
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "gb18030", "cp1252"]
_SEPARATORS = ",\t;|，"
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)

logger = logging.getLogger("ffnmem")


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def check_size(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} holds {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB.")


def check_rows(name: object, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{name} has more than {MAX_ROWS:,} rows, which is the limit.")


def all_rows(rows: Iterable[Row], name: object, dropped: Dropped) -> list[Row]:
    """The rows that aren't empty, once it is known that they are within the limit."""
    kept: list[Row] = []
    for row in rows:
        if row.empty:
            dropped[EMPTY] += 1
        else:
            kept.append(row)
            check_rows(name, len(kept))
    return kept


def visible(folder: Path, pattern: str) -> list[Path]:
    """The matching paths in order, without hidden ones and Excel's lock files."""
    paths = sorted(folder.glob(pattern))
    return [
        path for path in paths if not any(p.startswith((".", "~$")) for p in path.relative_to(folder).parts)
    ]


def read_lines(path: Path) -> Iterator[str]:
    """A file's lines, in the encoding that its first megabytes have."""
    try:
        with path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
            rest = file.readline(_SAMPLE_BYTES)
        # An odd length would cut UTF-16's line break in half.
        sample += rest[: len(rest) // 2 * 2] if rest.endswith(b"\n") else rest
        with path.open(encoding=_encoding(sample)) as lines:
            for line in lines:
                if "\0" in line:
                    raise UnicodeError
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8, UTF-16, GBK or Windows-1252. Save it as UTF-8."
        ) from error
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}.") from error


def _encoding(sample: bytes) -> str:
    # charset-normalizer would read some short UTF-8 files as GBK, and damaged ones as Windows-1252.
    text = sample.decode("utf-8", "replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if b"\0" not in sample and 4 * text.count("\ufffd") <= beyond_ascii:
        return "utf-8"
    # It would also read one Chinese word among English ones as a run of accented letters.
    runs = set(map(len, re.findall(rb"[\x80-\xff]+", sample)))
    paired = max(runs, default=0) >= 4 and not any(length % 2 for length in runs)
    encodings = _ENCODINGS[:-1] if paired else _ENCODINGS
    match = from_bytes(sample, cp_isolation=encodings, threshold=1.0, preemptive_behaviour=False).best()
    return match.encoding if match else "utf-8"


def read_rows(path: Path, required: Sequence[str] = ()) -> Iterator[Row]:
    """A table file's rows. A spreadsheet's header is the first row that names the required columns."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"{path} is not a kind of table that ffnmem reads. Save it as {', '.join(READERS)}.")
    return reader(path, required)


def _delimited(path: Path, required: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    for number, line in enumerate(islice(read_lines(path), HEADER_ROWS), 1):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS
        }
        if fitting := [mark for mark, cells in splits.items() if _is_header(cells, required)]:
            # A lone heading fits every separator, and only the file's name tells which is meant.
            mark = "\t" if "\t" in fitting and path.suffix.lower() != ".csv" else fitting[0]
            return _under_header(str(path), _split(path, mark, number), required)
    raise _no_header(path, required)


def _split(path: Path, separator: str, start: int) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_lines(path), start - 1, None)
    number = start - 1
    try:
        for number, cells in enumerate(
            csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), start
        ):
            yield number, cells
    except csv.Error as error:
        raise ValueError(
            f"{path}, row {number + 1}: a quotation mark is out of place ({error}). "
            "Put the whole cell in quotes and double those inside it."
        ) from error


def _excel(path: Path, required: Sequence[str]) -> Iterator[Row]:
    from ffnmem.facts.workbooks import sheet_rows  # openpyxl is slow to import

    found, others = False, []
    for sheet, group in groupby(_readable(path, sheet_rows(path)), key=itemgetter(0)):
        rows = enumerate(map(itemgetter(1), group), 1)
        top = list(islice(rows, HEADER_ROWS))
        if any(_is_header(cells, required) for _, cells in top):
            found = True
            yield from _under_header(f"{path}, sheet {sheet}", chain(top, rows), required)
        elif not all(is_blank(cell) for _, cells in top for cell in cells):
            others.append(repr(sheet))
    if not found:
        raise _no_header(path, required)
    if others:
        lacking = " and ".join(required)
        logger.warning("%s: left out the sheets with no header of %s: %s.", path, lacking, ", ".join(others))


def _readable(path: Path, rows: Iterator[tuple[str, list[Any]]]) -> Iterator[tuple[str, list[Any]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size("unpacked, it", sum(member.file_size for member in archive.infolist()))
        yield from rows
    except Exception as error:  # Damage surfaces as any error of zipfile, zlib, the XML parser or openpyxl.
        raise ValueError(f"{path} is not a readable Excel workbook: {first_line(error)}") from error


def _is_header(cells: Iterable[object], required: Sequence[str]) -> bool:
    return {column_name(str(cell)) for cell in cells} >= set(required)


def _no_header(path: Path, required: Sequence[str]) -> ValueError:
    return ValueError(
        f"{path}: none of the first {HEADER_ROWS} rows is a header with {' and '.join(required)}."
    )


def _under_header(name: str, rows: Iterator[tuple[int, list[Any]]], required: Sequence[str]) -> Iterator[Row]:
    header = next(cells for _, cells in rows if _is_header(cells, required))
    headings = ["" if is_blank(cell) else str(cell) for cell in header]
    while not headings[-1]:
        headings.pop()
    for number, cells in rows:
        if not all(map(is_blank, cells[len(headings) :])):
            raise ValueError(
                f"{name}, row {number}: it has more cells than the header's {len(headings)}. "
                "Name the extra column, or put text that holds a separator in quotes."
            )
        # A header comes again in joined files, and in part where some of its cells are merged downward.
        if cells != header and not (len(required) > 1 and _is_header(cells, required)):
            padded = [*cells, *[None] * len(headings)]
            yield Row(f"{name}, row {number}", list(zip(headings, padded, strict=False)))


def _decode(text: str, path: Path, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {line + error.lineno - 1}: broken JSON ({error.msg}).") from error
    except RecursionError as error:
        raise ValueError(f"{path}, line {line}: the JSON is nested too deeply.") from error


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield Row.of(f"{path}, line {number}", _decode(line.rstrip(), path, number))


def _json(path: Path, required: Sequence[str]) -> Iterator[Row]:
    """One document or JSON Lines, told apart by their first line: each is saved under the other's suffix."""
    first = [line.strip() for line in islice(filter(str.strip, read_lines(path)), 2)]
    if len(first) == 2 and first[0][0] + first[0][-1] in ("{}", '""'):
        return _json_lines(path)
    check_size(path, path.stat().st_size)
    records = _records(_decode("".join(read_lines(path)), path, 1), required)
    return (Row.of(f"{path}, record {number}", record) for number, record in enumerate(records, 1))


def _records(document: Any, required: Sequence[str]) -> list[Any]:
    """The records of a list, of an object that wraps one, or of an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if (
        required
        and _is_header(document, required)
        and all(isinstance(value, dict | list) for value in values)
    ):
        columns = [value if isinstance(value, dict) else dict(enumerate(value)) for value in values]
        keys = dict.fromkeys(key for column in columns for key in column)
        return [dict(zip(document, (column.get(key) for column in columns), strict=True)) for key in keys]
    wrapped = [document[key] for key in ("data", "facts", "rewrites", "rows", "records") if key in document]
    return wrapped[0] if len(wrapped) == 1 and isinstance(wrapped[0], list) else [document]


def _parquet(path: Path, required: Sequence[str]) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            records = (record for batch in file.iter_batches(1024) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield Row.of(f"{path}, row {number}", record)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Row]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".xlsx": _excel,
    ".xlsm": _excel,
    ".json": _json,
    ".jsonl": _json,
    ".ndjson": _json,
    ".parquet": _parquet,
}
