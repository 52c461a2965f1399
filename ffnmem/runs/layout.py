"""Where a run folder keeps each table, figure and block."""

import re
from collections.abc import Iterator
from pathlib import Path

from ffnmem.runs.manifest import Manifest


def check_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .+=-]{0,59}", name):
        raise ValueError(f"{name!r} can't name a file. Use up to 60 letters, digits, spaces and _ - . + =")
    return name


def table_path(folder: Path, name: str, *, summary: bool) -> Path:
    return folder / ("summaries" if summary else "tables") / f"{check_name(name)}.parquet"


def figure_path(folder: Path, name: str, suffix: str = "png") -> Path:
    return folder / "figures" / f"{check_name(name)}.{check_name(suffix)}"


def block_path(folder: Path, name: str) -> Path:
    return folder / "blocks" / f"{check_name(name)}.html"


def listed_paths(folder: Path, listed: Manifest) -> Iterator[Path]:
    """The files of all that the report shows."""
    for result in listed["results"].values():
        for name in result["tables"]:
            path = table_path(folder, name, summary=result["summary"])
            yield from (path, path.with_suffix(".csv"))
    for name, entry in listed["figures"].items():
        yield from (figure_path(folder, name, suffix) for suffix in ("png", "pdf", *entry.get("inputs", ())))
    yield from (block_path(folder, name) for name in listed["blocks"])
