"""Write and remove a run's files, and record their checksums in the manifest.

A file that no longer matches its checksum may hold a user's changes. It is moved to `superseded/`, and never
overwritten or deleted.
"""

import logging
from pathlib import Path

from ffnmem.runs import store
from ffnmem.runs.manifest import Manifest

FOLDERS = ("tables", "summaries", "figures", "blocks")

log = logging.getLogger(__name__)


def check_own(folder: Path) -> None:
    """Refuse a folder that no run has used, if it holds what a run would write."""
    if not any(any(folder.glob(sign)) for sign in ("manifest.json", store.LOCK, "chunks/*/*-*-*.zip")):
        for name in ("README.md", "report.html", *FOLDERS):
            if (path := folder / name).is_file() or any(path.glob("*")):
                raise ValueError(f"A run would write over {path}, which no run made. Use another folder.")


def write(folder: Path, listed: Manifest, path: Path, content: bytes) -> str:
    """Write one of the run's files, and return its checksum."""
    if not path.is_file() or path.read_bytes() != content:
        _rescue(folder, listed, path)
        store.write(path, content)
    checksum = listed["files"][_name(folder, path)] = store.checksum(content)
    return checksum


def written(folder: Path, listed: Manifest) -> set[Path]:
    """The files in the run's subfolders that it has written, whether or not it still shows them."""
    present = (path for name in FOLDERS for path in folder.glob(f"{name}/*"))
    return {path for path in present if _name(folder, path) in listed["files"]}


def remove(folder: Path, listed: Manifest, path: Path) -> None:
    _rescue(folder, listed, path)
    with store.writing(path):
        path.unlink(missing_ok=True)
    listed["files"].pop(_name(folder, path), None)


def set_aside(folder: Path, path: Path) -> Path:
    """Move a file to `superseded/`, under a name that its content decides."""
    kept = folder / "superseded" / f"{path.stem}-{store.checksum(path.read_bytes())}{path.suffix}"
    with store.writing(kept):
        return path.replace(kept)


def read_checked(path: Path, expected: str) -> bytes:
    if path.is_file() and store.checksum(content := path.read_bytes()) == expected:
        return content
    raise ValueError(f"{path} is missing or has changed. Run the analysis again: finished chunks are reused.")


def _rescue(folder: Path, listed: Manifest, path: Path) -> None:
    if path.is_file() and store.checksum(path.read_bytes()) != listed["files"].get(_name(folder, path)):
        log.warning("%s may hold changes of yours, so it is kept as %s.", path, set_aside(folder, path))


def _name(folder: Path, path: Path) -> str:
    return path.relative_to(folder).as_posix()
