"""Checking a figure's table, and splitting it into the groups or prompts that are drawn."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ffnmem.plot.relations import relation_name
from ffnmem.plot.theme import PALETTE

_TEXT = re.compile("fact|prompt|answer|token|word|prediction.*")
_LONGEST_PROMPT = 44

Groups = dict[str, pd.DataFrame]


def rows_of(table: pd.DataFrame, verb: str, *columns: str) -> pd.DataFrame:
    """The table, checked to have the columns. Text that `read_csv` made a number or NaN is text again."""
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table.columns):
        raise ValueError(f"This figure needs the rows of {verb}.")
    texts = [name for name in table.columns if _TEXT.fullmatch(str(name))]
    table = table.reset_index(drop=True)
    return table.assign(**{name: table[name].astype(str).fillna("") for name in texts})


def groups_of(table: pd.DataFrame, hue: str | None, keys: Sequence[str]) -> Groups:
    """The rows for each value of the column `hue`, by label. The models of a `model` column never mix.

    Within a group, the fact, the prompt and `keys` must identify a row. If they don't, tables were stacked,
    and a mean would pool them. An undivided table has the label "".
    """
    if hue is not None and (not isinstance(hue, str) or hue not in table):
        raise ValueError(f"hue must name a column of the table, and {hue!r} is none of {list(table)}.")
    models = ["model"] if "model" in table and table["model"].nunique(dropna=False) > 1 else []
    by = list(dict.fromkeys([*models, *([hue] if hue else [])]))
    table = distinct(table, [*by, *keys], "Add a column that tells them apart, and name it in hue=.")
    if not by:
        return {"": table}
    groups = {_label(by, values): rows for values, rows in table.groupby(by, sort=False, dropna=False)}
    if len(groups) > len(PALETTE):
        raise ValueError(
            f"There are {len(groups)} values of {' and '.join(by)}, and a figure takes {len(PALETTE)}."
        )
    return groups


def one_prompt(table: pd.DataFrame, prompt: int | str, keys: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """The rows of one prompt, given by its number from 0 or by its text, and a name for the title.

    If the table has other prompts, the name says which of them this is. `keys` identify a prompt's rows.
    """
    table = distinct(table, ["model", *keys])
    columns = list(table.columns.intersection(["model", "fact", "prompt"]))
    prompts = [rows for _, rows in table.groupby(columns, sort=False, dropna=False)] if columns else [table]
    texts = [_text_of(rows) for rows in prompts]
    number = texts.index(prompt) if prompt in texts else prompt
    if number not in range(len(prompts)):
        raise ValueError(
            f"prompt must be a number below {len(prompts)}, or a text of the table such as {texts[0]!r}."
        )
    rows = prompts[int(number)]
    notes = [str(rows["model"].iloc[0])] if "model" in rows else []
    if len(prompts) > 1:
        notes.append(f"one of {len(prompts):,} prompts")
    return rows, coverage(rows) + (f" ({', '.join(notes)})" if notes else "")


def distinct(
    table: pd.DataFrame, keys: Sequence[str], advice: str = "Draw them one at a time."
) -> pd.DataFrame:
    """The table with one row for each fact, prompt and `keys`. Rows that share those must be copies.

    A fact that lists a wording twice gives such copies, equal up to rounding.
    """
    keys = list(table.columns.intersection(["fact", "prompt", *keys]))
    numbers = table.select_dtypes(float).columns.difference(keys)
    first = table.groupby(keys, dropna=False)[numbers].transform("first") if len(numbers) else table[numbers]
    if not np.allclose(table[numbers], first, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise ValueError(f"The table stacks several results for the same facts, as from two models. {advice}")
    return table.drop_duplicates(keys)


def coverage(rows: pd.DataFrame) -> str:
    """What the rows are about: one prompt's text, or else the number of wordings or facts."""
    facts, prompts = (rows[name].nunique() if name in rows else 1 for name in ("fact", "prompt"))
    if facts > 1:
        return f"{facts:,} facts"
    if prompts > 1:
        return f"{prompts} wordings of one fact"
    text = " ".join(_text_of(rows).split()) or "the fact"
    return text if len(text) <= _LONGEST_PROMPT else "…" + text[1 - _LONGEST_PROMPT :]


def titled(opening: str, groups: Groups) -> str:
    """A title that goes on to say what the groups cover, and names the intervals if there are any."""
    covered = dict.fromkeys(coverage(rows) for rows in groups.values())
    counts = [rows["fact"].nunique() if "fact" in rows else 1 for rows in groups.values()]
    if max(counts) == 1:
        return f"{opening}: {next(iter(covered)) if len(covered) == 1 else 'one fact each'}"
    span = f"{min(counts):,} to " * (min(counts) < max(counts))
    return f"{opening} ({span}{max(counts):,} facts, 95% intervals)"


def unit_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in ("layer", "expert", "neuron", "head") if name in table]


def unit_names(rows: pd.DataFrame) -> tuple[list[str], str]:
    """Each row's unit as layer·neuron, layer·expert·neuron or layer·head, and the label for that axis."""
    columns = unit_columns(rows)
    return ["·".join(map(str, row)) for row in rows[columns].to_numpy()], "·".join(columns).capitalize()


def _text_of(rows: pd.DataFrame) -> str:
    return next((rows[name].iloc[0] for name in ("prompt", "fact") if name in rows), "")


def _label(columns: Sequence[str], values: Sequence[object]) -> str:
    names = [
        relation_name(value) if isinstance(value, str) and value else f"{column} = {value}"
        for column, value in zip(columns, values, strict=True)
    ]
    return ", ".join(names)
