"""Recognise a source of facts and hand it to its reader."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from os import PathLike
from pathlib import Path
from typing import Any

from ffnmem.facts.bundled import read_bundled
from ffnmem.facts.cells import Row, check_size, located
from ffnmem.facts.columns import Header
from ffnmem.facts.entry import Dropped, Entry, all_rows, check_rows
from ffnmem.facts.files import TABLES, read_rows, visible
from ffnmem.facts.folders import FOLDER_FORMATS, Folder
from ffnmem.facts.frames import frame_rows, hub_dataset, is_hub_id
from ffnmem.facts.records import RECORD_FORMATS
from ffnmem.facts.table import REQUIRED, read_table
from ffnmem.facts.text_files import suffix

Source = str | PathLike[str] | Iterable[Mapping[str, Any]]


def source_name(source: Source) -> str:
    return str(source) if isinstance(source, str | PathLike) else "The table"


def read_entries(
    source: Source,
    dropped: Dropped,
    language: str | None,
    split: str | None,
    columns: Mapping[str, str] | None,
    encoding: str | None,
) -> Iterable[Entry]:
    """The source's entries in its own order, and in the given language if one is given."""
    name = source_name(source)
    header = Header([*REQUIRED, *(fields for fields, _ in RECORD_FORMATS.values())], columns)
    on_hub = is_hub_id(source)
    if split is not None and not (on_hub or isinstance(source, Mapping)):
        raise ValueError(f"split= picks a part of a hub data set or a DatasetDict. {name} is neither.")
    if isinstance(source, str) and source == "bundled":
        return (Entry(name, fact) for fact in read_bundled(language))
    if isinstance(source, str | PathLike) and not on_hub:
        entries = _read_path(name, header, language, encoding, dropped)
    else:
        table = hub_dataset(name) if on_hub else source
        if isinstance(table, Sized):
            check_rows(name, len(table))
        entries = _read_rows(all_rows(frame_rows(table, name, split), name, dropped), header, dropped)
    return entries if language is None else _in_language(list(entries), language, name)


def _read_path(
    name: str, header: Header, language: str | None, encoding: str | None, dropped: Dropped
) -> Iterator[Entry]:
    path = Path(name).expanduser()
    if not os.path.exists(path) or not name:  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise ValueError(f'There is no file or folder {name!r:.200}. The package\'s own facts are "bundled".')
    folder, only = (path, "*") if path.is_dir() else (path.parent, glob.escape(path.name))
    for (main, *others), read in FOLDER_FORMATS.values():
        if (
            set(folder.glob(main)) & set(folder.glob(only))
            and all(any(folder.glob(o)) for o in others)
            and not header.chose
        ):
            yield from read(Folder(folder, only, language, encoding, dropped))
            return
    files = [path]
    if path.is_dir():
        every = list(filter(Path.is_file, visible(path, "**/*")))
        files = [file for file in every if suffix(file) in TABLES]
        dropped["files that aren't named as tables"] += len(every) - len(files)
    check_size(path, sum(file.stat().st_size for file in files))
    for file in files:
        yield from _read_rows(all_rows(read_rows(file, header, encoding), file, dropped), header, dropped)


def _read_rows(rows: list[Row], header: Header, dropped: Dropped) -> Iterator[Entry]:
    """Rows in the format that their columns show. A record may leave out a field, so all rows count."""
    if not rows:
        return
    headings = dict.fromkeys(heading for row in rows for heading, _ in row.cells)
    if not header.fits(headings):
        raise ValueError(
            f"{rows[0].place}: {header.missing(headings)} "
            f"For {', '.join(FOLDER_FORMATS)}, pass the set's own folder."
        )
    if Header(REQUIRED, header.chose).fits(headings):
        yield from read_table([row.under(header) for row in rows], dropped)
        return
    read = next(
        read for fields, read in RECORD_FORMATS.values() if Header([fields], header.chose).fits(headings)
    )
    for row in rows:
        with located(row.place):
            yield from read(row.place, dict(row.under(header).cells), dropped)


def _in_language(entries: list[Entry], language: str, name: str) -> list[Entry]:
    kept = [entry for entry in entries if (entry.fact.language or "").lower() == language.lower()]
    if entries and not kept:
        known = ", ".join(sorted({entry.fact.language or "" for entry in entries} - {""}))
        has = f"Its languages are: {known}." if known else "It has no language column."
        raise ValueError(f"{name} has no facts in the language {language!r}. {has}")
    return kept
