"""Recognise a source of facts and hand it to its reader."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from os import PathLike
from pathlib import Path
from typing import Any

from ffnmem.facts.bundled import read_bundled
from ffnmem.facts.cells import Row, located
from ffnmem.facts.entry import Dropped, Entry
from ffnmem.facts.files import READERS, all_rows, check_rows, check_size, read_rows, visible
from ffnmem.facts.folders import FOLDER_FORMATS
from ffnmem.facts.frames import frame_rows, hub_dataset, is_hub_id
from ffnmem.facts.records import RECORD_FORMATS
from ffnmem.facts.table import REQUIRED, read_table

Source = str | PathLike[str] | Iterable[Mapping[str, Any]]


def source_name(source: Source) -> str:
    return str(source) if isinstance(source, str | PathLike) else "The table"


def read_entries(
    source: Source, language: str | None, split: str | None, dropped: Dropped
) -> Iterable[Entry]:
    """The source's entries in its own order, and in the given language if one is given."""
    name = source_name(source)
    on_hub = is_hub_id(source)
    if split is not None and not (on_hub or isinstance(source, Mapping)):
        raise ValueError(f"split= picks a part of a hub data set or a DatasetDict. {name} is neither.")
    if isinstance(source, str) and source == "bundled":
        return (Entry(name, fact) for fact in read_bundled(language))
    if isinstance(source, str | PathLike) and not on_hub:
        entries = _read_path(name, language, dropped)
    else:
        table = hub_dataset(name) if on_hub else source
        if isinstance(table, Sized):
            check_rows(name, len(table))
        entries = _read_rows(all_rows(frame_rows(table, name, split), name, dropped), dropped)
    return entries if language is None else _in_language(list(entries), language, name)


def _read_path(name: str, language: str | None, dropped: Dropped) -> Iterator[Entry]:
    path = Path(name).expanduser()
    if not os.path.exists(path) or not name:  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise ValueError(f'There is no file or folder {name!r:.200}. The package\'s own facts are "bundled".')
    files = [path]
    if path.is_dir():
        for parts, read in FOLDER_FORMATS.values():
            if all((path / part).exists() for part in parts):
                yield from read(path, language, dropped)
                return
        every = list(filter(Path.is_file, visible(path, "**/*")))
        files = [file for file in every if file.suffix.lower() in READERS.keys() - {".txt"}]
        dropped["files that aren't named as tables"] += len(every) - len(files)
    check_size(path, sum(file.stat().st_size for file in files))
    for file in files:
        yield from _read_rows(all_rows(read_rows(file, REQUIRED), file, dropped), dropped)


def _read_rows(rows: list[Row], dropped: Dropped) -> Iterator[Entry]:
    """Rows in the format of the first."""
    if not rows:
        return
    columns = rows[0].columns
    if columns >= set(REQUIRED):
        yield from read_table(rows, dropped)
        return
    for fields, read in RECORD_FORMATS.values():
        if columns >= fields:
            for row in rows:
                with located(row.place):
                    yield from read(row.place, dict(row.cells))
            return
    raise ValueError(
        f"{rows[0].place}: expected the columns prompt and answer, or a record of "
        f"{', '.join(RECORD_FORMATS)}, but found {sorted(columns)!r:.200}. "
        f"For {', '.join(FOLDER_FORMATS)}, pass the set's own folder."
    )


def _in_language(entries: list[Entry], language: str, name: str) -> list[Entry]:
    kept = [entry for entry in entries if (entry.fact.language or "").lower() == language.lower()]
    if entries and not kept:
        known = ", ".join(sorted({entry.fact.language or "" for entry in entries} - {""}))
        has = f"Its languages are: {known}." if known else "It has no language column."
        raise ValueError(f"{name} has no facts in the language {language!r}. {has}")
    return kept
