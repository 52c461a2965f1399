"""What the figures ask of their tables."""

import pandas as pd


def require(table: pd.DataFrame, verb: str, *columns: str) -> None:
    if table.empty or not set(columns) <= set(table.columns):
        raise ValueError(f"This figure needs the rows of {verb}.")


def first_prompt(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["fact"] == table["fact"].iloc[0]) & (table["prompt"] == table["prompt"].iloc[0])]
