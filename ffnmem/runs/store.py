"""Files of a run folder: written whole or not at all, and holding data only, never code."""

import codecs
import io
import json
import logging
import os
import sys
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import xxhash
from filelock import FileLock, Timeout

from ffnmem.splitting import parts_of
from ffnmem.validation import NothingToRun

LOCK = ".ffnmem.lock"

log = logging.getLogger(__name__)


class FolderError(ValueError, OSError):
    """The run folder can't be written: the disk is full, or the folder isn't ours to write."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FolderError(
            f"Can't write {path}: {error.strerror or error}. Finished work is kept; fix this and run again."
        ) from error


def write(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a kill or a power cut leaves either the old or the new one."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with writing(path):
            with temporary.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The system releases the lock when its holder dies."""
    lock = FileLock(folder / LOCK)
    with writing(folder / LOCK):
        try:
            lock.acquire(timeout=5)
        except Timeout:
            log.warning("Waiting for another process that is working in %s.", folder)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def checksum(content: bytes) -> str:
    """The hash by which a manifest knows a file. It is part of the folder's format."""
    return xxhash.xxh3_64_hexdigest(content + b"\0")


def to_parquet(table: pd.DataFrame) -> bytes:
    try:
        return table.to_parquet()
    except pa.ArrowException as error:
        raise ValueError(f"A column mixes types, so the table can't be saved: {error.args[-1]}") from error


def from_parquet(content: bytes) -> pd.DataFrame:
    stored = pq.ParquetFile(pa.BufferReader(content)).read()
    table = stored.to_pandas()
    table.attrs = json.loads(stored.schema.metadata.get(b"PANDAS_ATTRS", "{}"))
    for field in stored.schema:
        if pa.types.is_list(field.type):  # pandas would turn each list into an array
            table[field.name] = pd.Series(stored[field.name].to_pylist(), index=table.index, dtype=object)
    return table


def to_csv(table: pd.DataFrame) -> bytes:
    """CSV for Excel: the byte-order mark keeps Chinese intact, and an apostrophe keeps `=1+1` text."""
    columns = [
        pa.array(column) if column.dtype.kind in "biuf" else _as_text(column.astype("str"))
        for _, column in table.items()
    ]
    names = _as_text(table.columns).to_pylist()
    buffer = io.BytesIO()
    pyarrow.csv.write_csv(pa.table(columns, names=names), buffer)
    return codecs.BOM_UTF8 + buffer.getvalue()


def _as_text(texts: Any) -> pa.Array:
    return pc.replace_substring_regex(pa.array(texts, pa.large_string()), r"^(\s*[-+=@])", r"'\1")


def pack(result: Any) -> bytes:
    """A chunk's result as a zip of Parquet tables and a JSON description. Its checksums reveal damage."""
    about: dict[str, Any] = {}
    if isinstance(result, NothingToRun):
        parts, about["nothing"] = {}, str(result)
    elif isinstance(result, pd.DataFrame):
        parts = {"table": result}
    else:
        parts, about["type"] = parts_of(result), [type(result).__module__, type(result).__qualname__]
    tables = {name: part for name, part in parts.items() if isinstance(part, pd.DataFrame)}
    about["values"] = {name: None if name in tables else part for name, part in parts.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("result.json", json.dumps(about, default=_refuse))
        for name, table in tables.items():
            archive.writestr(f"{name}.parquet", to_parquet(table))
    return buffer.getvalue()


def _refuse(value: object) -> None:
    raise ValueError(f"A verb's result can hold tables and plain JSON values, not a {type(value).__name__}.")


def unpack(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        about = json.loads(archive.read("result.json"))
        tables = {
            name.removesuffix(".parquet"): from_parquet(archive.read(name)) for name in archive.namelist()[1:]
        }
    if "nothing" in about:
        return NothingToRun(about["nothing"])
    if "type" not in about:
        return tables["table"]
    # Nothing is imported or called on a file's word, apart from a dataclass that is already loaded.
    module, name = about["type"]
    kind: Any = getattr(sys.modules.get(module), name, None)
    if kind is not dict and not hasattr(kind, "__dataclass_fields__"):
        raise ValueError(f"The verb's result, {name}, must be defined at the top level of a module.")
    return kind(**about["values"] | tables)


def intact(path: Path) -> bool:
    """Whether a chunk is there and can be trusted."""
    if not path.exists():
        return False
    with (
        suppress(zipfile.BadZipFile, OSError, ValueError, EOFError, RuntimeError),
        zipfile.ZipFile(path) as archive,
    ):
        if archive.testzip() is None and archive.namelist()[:1] == ["result.json"]:
            return True
    log.warning("The chunk %s is damaged, and is computed again.", path)
    return False
