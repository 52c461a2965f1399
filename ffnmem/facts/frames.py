"""Stream the rows of a table that is not a file: a DataFrame, a dataset, a list or a hub id."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ffnmem.facts.cells import Row, readable
from ffnmem.facts.files import PROSE, TABLES
from ffnmem.facts.text_files import suffix
from ffnmem.validation import check_choice


def frame_rows(table: object, name: str, split: str | None = None) -> Iterator[Row]:
    """The rows of a DataFrame, or of any iterable of records or texts, counted from 0."""
    if isinstance(table, Mapping):
        table = _one_split(table, name, split)
    if isinstance(table, pd.DataFrame):
        frame = table.reset_index(allow_duplicates=True) if any(table.index.names) else table
        headings = [str(heading) for heading in frame.columns]
        types = dict(zip(headings, frame.dtypes, strict=True))
        return (
            Row(f"{name}, row {number}", list(zip(headings, values, strict=True))).typed(types)
            for number, values in enumerate(frame.itertuples(index=False, name=None))
        )
    if not isinstance(table, Iterable) or isinstance(table, bytes):
        raise ValueError(f"{name} must be a path, a DataFrame, a dataset or a list, not {table!r:.60}.")
    features = getattr(table, "features", None)
    types = dict(features) if isinstance(features, Mapping) else {}
    return (Row.of(f"{name}, row {number}", record).typed(types) for number, record in enumerate(table))


def is_hub_id(source: object) -> bool:
    """Whether the source reads `owner/name` and is unlikely to be a mistyped path."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not Path(source).parent.exists() and suffix(Path(source)) not in TABLES + PROSE


def hub_dataset(name: str) -> Any:
    """A hub data set's splits, streamed."""
    import datasets

    with readable(repr(name), "file, nor a data set to be had from the hub"):
        return datasets.load_dataset(name, streaming=True)


def _one_split(splits: Mapping[str, Any], name: str, split: str | None) -> Any:
    if not splits or not all(hasattr(value, "features") for value in splits.values()):
        raise ValueError(f"{name} is a dict. Pass a list of rows, or pandas.DataFrame(...) for columns.")
    if split is None and len(splits) > 1:
        raise ValueError(f"{name} has the splits {', '.join(splits)}. Pick one.")
    split = next(iter(splits)) if split is None else split
    check_choice("split", split, splits)
    return splits[split]
