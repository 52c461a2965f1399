"""Files for workers with no shared disk. They wait on the scheduler, in pieces that a message can hold."""

import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import get_client, get_worker

from ffnmem.runs.paths import files_in

PIECE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Parcel:
    """A file or folder called `name`. `files` gives each file's pieces, as names of dask datasets."""

    id: str
    name: str
    files: dict[str, list[str]]

    def fetch(self) -> Path:
        """On a worker, the path of its own copy."""
        folder = Path(get_worker().local_directory, self.id)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            for name, pieces in self.files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with (partial / name).open("wb") as stream:
                    stream.writelines(map(get_client().get_dataset, pieces))
            partial.rename(folder)
        return folder / self.name


@dataclass(frozen=True)
class Forwarded:
    """Stands for a path in a pickle, and is unpickled as the path of the worker's copy."""

    parcel: Parcel
    as_text: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return (str, (Forwarded(self.parcel, False),)) if self.as_text else (Parcel.fetch, (self.parcel,))


def send(client: Any, path: Path) -> Parcel:
    path = path.absolute()
    parcel = Parcel(f"ffnmem-{uuid.uuid4().hex}", path.name, {})
    for number, file in enumerate(files_in(path)):
        pieces = parcel.files[file.relative_to(path.parent).as_posix()] = []
        with file.open("rb") as stream:
            while piece := stream.read(PIECE_BYTES):
                pieces.append(f"{parcel.id}-{number}-{len(pieces)}")
                client.publish_dataset(piece, name=pieces[-1])
    return parcel


def discard(client: Any, parcel: Parcel) -> None:
    if client.status == "running":
        for pieces in parcel.files.values():
            for piece in pieces:
                client.unpublish_dataset(piece)
        client.run(_remove, parcel.id, on_error="ignore")


def _remove(name: str, dask_worker: Any) -> None:
    shutil.rmtree(Path(dask_worker.local_directory, name), ignore_errors=True)
