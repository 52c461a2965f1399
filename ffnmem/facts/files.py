"""Stream the rows of a table file of any kind."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ffnmem.facts.cells import Row, check_size, readable
from ffnmem.facts.columns import Header
from ffnmem.facts.grids import grid_rows, text_grids
from ffnmem.facts.text_files import TextFile, suffix
from ffnmem.facts.workbooks import sheets

_WORKBOOKS, _JSON = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", *_WORKBOOKS, *_JSON, ".parquet")
# Files with these suffixes are usually prose, so they are read as tables only if named as the source.
PROSE = (".txt", ".md")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def visible(folder: Path, pattern: str) -> list[Path]:
    """The matching paths in order, without hidden ones and Excel's lock files."""
    paths = sorted(folder.glob(pattern))
    return [
        path for path in paths if not any(p.startswith((".", "~$")) for p in path.relative_to(folder).parts)
    ]


def read_rows(path: Path, header: Header, encoding: str | None) -> Iterator[Row]:
    kind = suffix(path)
    if kind not in TABLES + PROSE:
        raise ValueError(f"{path} is no table that ffnmem reads. Save it as {', '.join(TABLES + PROSE)}.")
    if kind == ".parquet":
        return _parquet(path)
    if kind in _JSON:
        return _json(TextFile(path, encoding), header)
    grids = sheets(path) if kind in _WORKBOOKS else text_grids(TextFile(path, encoding), header)
    return grid_rows(path, grids, header)


def read_document(file: TextFile) -> Any:
    """A file that is one JSON value, with its numbers as they are written."""
    check_size(file.path, sum(map(len, file.lines(1 << 20))))
    return _decode("".join(file.lines()), file.path, 1)


def _decode(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {line + error.lineno - 1}: broken JSON ({error.msg}).") from error
    except RecursionError as error:
        raise ValueError(f"{path}, line {line}: the JSON is nested too deeply.") from error


def _json(file: TextFile, header: Header) -> Iterator[Row]:
    """Read JSON or JSON Lines. The first line decides which, since the suffixes are often mixed up."""
    first = [line.strip() for line in islice(filter(str.strip, file.lines()), 2)]
    if len(first) == 2 and first[0][0] + first[0][-1] in ("{}", '""'):
        lines = ((number, line.rstrip()) for number, line in enumerate(file.lines(), 1) if line.strip())
        return (Row.of(f"{file.path}, line {at}", _decode(line, file.path, at)) for at, line in lines)
    records = _records(read_document(file), header)
    return (Row.of(f"{file.path}, record {number}", record) for number, record in enumerate(records, 1))


def _records(document: Any, header: Header) -> list[Any]:
    """The records of a list, or of an object that wraps one, or holds the columns, or holds the rows."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if header.fits(document) and all(isinstance(value, dict | list) for value in values):
        columns = [value if isinstance(value, dict) else dict(enumerate(value)) for value in values]
        keys = dict.fromkeys(key for column in columns for key in column)
        return [dict(zip(document, (column.get(key) for column in columns), strict=True)) for key in keys]
    wrapped = [document[key] for key in ("data", "facts", "rewrites", "rows", "records") if key in document]
    if len(wrapped) == 1 and isinstance(wrapped[0], list):
        names = document.get("columns") or ()
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in wrapped[0]]
    return values if all(isinstance(value, dict) and header.fits(value) for value in values) else [document]


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with readable(path, "Parquet file"), pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
        types = {field.name: field.type for field in file.schema_arrow}
        records = (record for batch in file.iter_batches(1024) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield Row.of(f"{path}, row {number}", record).typed(types)
