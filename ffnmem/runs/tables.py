"""A run's finished tables: Parquet with a CSV copy, listed in the manifest, and never overwritten unseen."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ffnmem.runs import ledger, manifest, store
from ffnmem.runs.layout import table_path
from ffnmem.splitting import is_numbered, parts_of

log = logging.getLogger(__name__)


def tables_of(name: str, result: Any) -> dict[str, pd.DataFrame]:
    """A table as `name`, or the tables among a result's fields and properties as `name.field`."""
    if isinstance(result, pd.DataFrame | pd.Series):
        return {name: _flat(result)}
    members = vars(type(result)).items()
    derived = [key for key, kind in members if isinstance(kind, property | cached_property) and key[0] != "_"]
    parts = parts_of(result) | {key: getattr(result, key) for key in derived}
    return {f"{name}.{key}": _flat(part) for key, part in parts.items() if isinstance(part, pd.DataFrame)}


def _flat(table: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """The result of a `groupby` or a pivot as a table with plain columns.

    An unnamed integer index may hold data, such as years, so it becomes a column. It is dropped only if it
    just numbers the rows, or if the table has a `fact` or `layer` column to identify them.
    """
    table = table.to_frame() if isinstance(table, pd.Series) else table
    spare = is_numbered(table) and (
        "fact" in table or "layer" in table or table.index.isin(range(len(table))).all()
    )
    twins = {name: f"{name} (value)" for name in table.index.names if name}
    table = table.rename(columns=twins).reset_index(drop=bool(spare))
    table.columns = [
        " ".join(map(str, label)).strip() if isinstance(label, tuple) else str(label)
        for label in table.columns
    ]
    ranges = [name for name, column in table.items() if isinstance(next(iter(column), None), pd.Interval)]
    return table.astype(dict.fromkeys(ranges, "str"))


def publish(
    folder: Path, listed: manifest.Manifest, name: str, result: Any, provenance: dict[str, Any]
) -> None:
    entries = {}
    for title, table in tables_of(name, result).items():
        path = table_path(folder, title, summary=provenance["summary"])
        content = store.to_parquet(table)
        if path.exists() and path.read_bytes() != content:
            kept = ledger.set_aside(folder, path)
            if not kept.with_suffix(".json").exists():
                store.write(kept.with_suffix(".json"), manifest.as_json(listed["results"].get(name)))
            log.warning("The table %r has changed. The earlier one is kept as %s.", title, kept)
        ledger.write(folder, listed, path.with_suffix(".csv"), store.to_csv(table))
        entries[title] = {"rows": len(table), "hash": ledger.write(folder, listed, path, content)}
    listed["results"][name] = provenance | {"tables": entries}
    listed["environment"] = manifest.environment()


def load(folder: Path, listed: manifest.Manifest, name: str) -> pd.DataFrame:
    for result in listed["results"].values():
        if name in result["tables"]:
            path = table_path(folder, name, summary=result["summary"])
            return store.from_parquet(ledger.read_checked(path, result["tables"][name]["hash"]))
    raise ValueError(f"The run has no table named {name!r}.")


def hash_of(listed: manifest.Manifest, name: str | None) -> str | None:
    entries = (result["tables"][name] for result in listed["results"].values() if name in result["tables"])
    return next((entry["hash"] for entry in entries), None)
