"""`manifest.json`: what a run folder holds and where it came from, with nothing private in it."""

import json
import math
import re
import subprocess
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import ffnmem
from ffnmem.runs import store
from ffnmem.runs.installation import versions
from ffnmem.runs.keys import digest

FORMAT = 1

Manifest = dict[str, Any]
SHOWN = ("results", "figures", "blocks", "report")
_PARTS = (*SHOWN, "environment", "files")
_PLAIN_WORD = re.compile(r"(?!hf_)[A-Za-z0-9_-]{0,24}")
_PRIVATE_OPTION = re.compile(r"(^|_)(token|key|secret|password|user|username|auth)$", re.IGNORECASE)


def read(folder: Path) -> Manifest:
    """The folder's manifest, or an empty one if it has none."""
    path = folder / "manifest.json"
    if not path.exists():
        return {"format": FORMAT} | {part: {} for part in _PARTS}
    try:
        manifest = json.loads(path.read_bytes())
        found = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path) from error
    if found != FORMAT:
        raise ValueError(f"{path} has format {found!r}, but ffnmem {ffnmem.__version__} reads only {FORMAT}.")
    manifest.setdefault("files", {})  # The format doesn't require it.
    if not (
        all(_holds(manifest, part, dict) for part in _PARTS)
        and all(_holds(result, "tables", dict) for result in manifest["results"].values())
        and isinstance(sections := manifest["report"].get("sections", []), list)
        and all(_holds(section, "show", list) for section in sections)
    ):
        raise damaged(path)
    return manifest


def _holds(entry: object, name: str, kind: type) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get(name), kind)


def damaged(path: Path) -> ValueError:
    return ValueError(
        f"{path} is damaged or isn't a run's manifest. Move it away and run again: chunks are reused."
    )


@contextmanager
def editing(folder: Path) -> Iterator[Manifest]:
    """Change the manifest, and the files that it lists, while no other process does."""
    with store.locked(folder):
        manifest = read(folder)
        yield manifest
        store.write(folder / "manifest.json", as_json(manifest))


def entries(listed: Manifest) -> set[tuple[str, str]]:
    """All that the report shows, each as its part of the manifest and its name."""
    return {(part, name) for part in SHOWN for name in listed[part]}


def unlist(listed: Manifest, unwanted: set[tuple[str, str]]) -> None:
    """Take entries out, and out of the sections that show them."""
    before = _showable(listed)
    for part, name in unwanted:
        listed[part].pop(name, None)
    gone = before - _showable(listed)
    for section in listed["report"].get("sections", []):
        section["show"] = [name for name in section["show"] if name not in gone]


def _showable(listed: Manifest) -> set[str]:
    tables = (name for result in listed["results"].values() for name in result["tables"])
    return {*listed["results"], *tables, *listed["figures"], *listed["blocks"]}


def as_json(value: object) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=1) + "\n").encode()


def describe_model(model: Any) -> dict[str, Any]:
    """A model for the record. A description taken when the result was computed stands as it is."""
    if isinstance(model, dict):
        return model
    return {
        "name": model.name,
        "revision": model.revision,
        "fingerprint": model.fingerprint(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
    }


def describe(value: Any, name: str = "") -> Any:
    """An option for the record. Only numbers and plain words are shown; a path or a text leaves a hash."""
    if isinstance(value, str) and _PRIVATE_OPTION.search(name):
        return "withheld"
    if value is None or isinstance(value, bool) or (isinstance(value, str) and _PLAIN_WORD.fullmatch(value)):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple) and len(value) <= 24:
        members = [describe(member, name) for member in value]
        if not any(isinstance(member, dict) for member in members):
            return members
    count = {"count": len(value)} if isinstance(value, Sized) and not isinstance(value, str) else {}
    return count | {"hash": digest(value)}


def environment() -> dict[str, Any]:
    checkout = Path(ffnmem.__file__).parents[1]
    return {
        "ffnmem": ffnmem.__version__,
        **versions(),
        "git_commit": _commit(Path.cwd()),
        "ffnmem_git_commit": _commit(checkout) if (checkout / ".git").exists() else None,
    }


@cache
def _commit(folder: Path) -> str | None:
    command = ["git", "--no-optional-locks", "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
