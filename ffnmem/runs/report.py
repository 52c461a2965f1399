"""A run's `README.md` and `report.html`, written from its folder alone. No model, no torch."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from ffnmem.reports.pages import as_base64, render
from ffnmem.runs import ledger, manifest, tables
from ffnmem.runs.layout import block_path, figure_path

PAGE_ROWS = 1000


def report(folder: str | os.PathLike[str]) -> Path:
    """Redraw a run's figures and pages from its saved tables, and return the path of `report.html`."""
    from ffnmem.runs import figures

    folder = Path(folder).expanduser()
    if not (folder / "manifest.json").is_file():
        raise ValueError(f"{folder} is not a run folder: it has no manifest.json.")
    with manifest.editing(folder) as listed:
        try:
            figures.refresh(folder, listed)
            for name in listed["figures"]:
                figures.redraw(folder, listed, name)
            return write_pages(folder, listed)
        except (KeyError, TypeError, AttributeError, jinja2.UndefinedError) as error:
            raise manifest.damaged(folder / "manifest.json") from error


def write_pages(folder: Path, listed: manifest.Manifest) -> Path:
    context = {
        "title": listed["report"].get("title", "ffnmem report"),
        "findings": listed["report"].get("findings", []),
        "sections": _sections(folder, listed),
        "provenance": _provenance(listed),
        "environment": {name: value for name, value in listed["environment"].items() if value},
    }
    readme, page = render(context)
    ledger.write(folder, listed, folder / "README.md", readme.encode())
    ledger.write(folder, listed, folder / "report.html", page.encode())
    return folder / "report.html"


def _sections(folder: Path, listed: manifest.Manifest) -> list[dict[str, Any]]:
    exhibits = [*_figures(folder, listed), *_blocks(folder, listed), *_tables(folder, listed)]
    sections = []
    shown = set()
    for section in listed["report"].get("sections", []):
        chosen = []
        for name in section["show"]:
            named = [exhibit for exhibit in exhibits if name in (exhibit["name"], exhibit.get("result"))]
            if not named:
                raise ValueError(f"The section {section['title']!r} shows {name!r}, which was not saved.")
            chosen += named
        shown |= set(map(id, chosen))
        sections.append(section | {"exhibits": chosen})
    if rest := [exhibit for exhibit in exhibits if id(exhibit) not in shown]:
        sections.append({"title": "Further results" if sections else "Results", "text": [], "exhibits": rest})
    return sections


def _figures(folder: Path, listed: manifest.Manifest) -> Iterable[dict[str, Any]]:
    for name in listed["figures"]:
        path = figure_path(folder, name)
        if not path.is_file():
            raise ValueError(f"{path} is missing. Run the analysis again: finished chunks are reused.")
        yield {"kind": "figure", "name": name, "png": as_base64(path.read_bytes())}


def _blocks(folder: Path, listed: manifest.Manifest) -> Iterable[dict[str, Any]]:
    for name, entry in listed["blocks"].items():
        content = ledger.read_checked(block_path(folder, name), entry["hash"])
        yield {"kind": "block", "name": name, "html": content.decode()}


def _tables(folder: Path, listed: manifest.Manifest) -> Iterable[dict[str, Any]]:
    for result, entry in sorted(listed["results"].items(), key=lambda item: not item[1]["summary"]):
        for name in entry["tables"]:
            table = tables.load(folder, listed, name)
            yield {
                "kind": "table",
                "name": name,
                "result": result,
                "summary": entry["summary"],
                "count": len(table),
                "columns": [(label, column.dtype.kind in "iuf") for label, column in table.items()],
                "rows": list(table.head(PAGE_ROWS).itertuples(index=False, name=None)),
            }


def _provenance(listed: manifest.Manifest) -> list[list[str]]:
    rows = []
    for name, result in listed["results"].items():
        if model := result.get("model"):
            revision = f" at {model['revision'][:12]}" if model["revision"] else ""
            data = result.get("data")
            rows.append(
                [
                    name,
                    result.get("verb", ""),
                    f"{model['name']}{revision} ({model['dtype']}, {model['device']})",
                    f"{data['count']:,} ({data['hash'][:8]})" if data else "",
                    ", ".join(f"{key}={_option(value)}" for key, value in result["options"].items()),
                ]
            )
    return rows


def _option(value: object) -> str:
    return f"({value['hash'][:8]})" if isinstance(value, dict) else json.dumps(value).replace('"', "")
