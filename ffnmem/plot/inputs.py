"""What the figures ask of their tables."""

import re

import pandas as pd

_TEXT = re.compile("fact|prompt|answer|token|word|prediction.*")


def rows_of(table: pd.DataFrame, verb: str, *columns: str) -> pd.DataFrame:
    """The table, if it has the columns, with its text as text: `read_csv` makes numbers and NaN of some."""
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table.columns):
        raise ValueError(f"This figure needs the rows of {verb}.")
    texts = [name for name in table.columns if _TEXT.fullmatch(str(name))]
    return table.assign(**{name: table[name].astype(str).fillna("") for name in texts})


def of_first_prompt(table: pd.DataFrame) -> pd.DataFrame:
    keys = table[table.columns.intersection(["fact", "prompt"])]
    return table[(keys == keys.iloc[0]).all(axis=1)]


def titled(opening: str, rows: pd.DataFrame) -> str:
    """A title that ends in the rows' prompt or, failing that, their fact."""
    names = [rows[column].iloc[0] for column in ("prompt", "fact") if column in rows]
    name = " ".join(names[0].split()) if names else "the fact"
    return f"{opening} {name if len(name) <= 44 else '…' + name[-43:]}"


def neuron_names(rows: pd.DataFrame) -> tuple[list[str], str]:
    """Each row's neuron as layer·neuron, or in a mixture as layer·expert·neuron, and the axis's label."""
    parts = rows.filter(["layer", "expert", "neuron"])
    return ["·".join(map(str, row)) for row in parts.to_numpy()], "·".join(parts).capitalize()
