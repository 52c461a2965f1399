"""The files and folders that a verb is given. They count in a run's key, and are sent to remote workers."""

import os
import re
from pathlib import Path

import xxhash


def named_path(value: object) -> Path | None:
    """The existing file or folder that a value names. A text names a folder only with a slash and a word."""
    # Unlike Path's methods, those of os.path don't raise on a text that can't be a name.
    if not isinstance(value, str | os.PathLike) or not os.path.exists(name := os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return None
    path = Path(name)
    explicit = not isinstance(value, str) or re.search(r"\w[/\\]|[/\\]\w", value)
    return path if path.is_file() or (explicit and path.is_dir()) else None


def files_in(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def path_digest(path: Path) -> str:
    """The hash of a file's content. A folder may be vast, so its files count by name, size and time."""
    hasher = xxhash.xxh3_64()
    if path.is_dir():
        for file in files_in(path):
            hasher.update(
                ascii((file, (about := file.stat()).st_size, about.st_ctime_ns, about.st_mtime_ns)).encode()
            )
    else:
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()
