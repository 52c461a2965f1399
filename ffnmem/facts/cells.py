"""One row of a table: its columns under their standard names, and its values as the text they were."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

_OTHER_NAMES = {
    "prompt": "prompts question 提示 提示词 提示语 问题 题目 模板",
    "answer": "答案 回答 原答案 旧答案 正确答案",
    "subject": "subjects 主语 主体 实体",
    "relation": "relations 关系",
    "paraphrases": "paraphrase 改写 改述 复述 同义句",
    "language": "lang 语言 语种",
    "id": "fact_id 编号 标识",
    "new_answer": "新答案 新回答",
    "neighbors": "neighbor neighbours neighbour 邻居 邻近提示",
    "text": "content sentence paragraph context 文本 正文 内容 句子 段落",
}
_STANDARD = {
    name.replace("_", ""): standard
    for standard, others in _OTHER_NAMES.items()
    for name in [standard, *others.split()]
}
# These are common headings in their own right, so they count only where the column proper is absent.
_STAND_INS = {"question", "content", "sentence", "paragraph", "context"}
_LISTS = ("paraphrases", "neighbors")
_UNSEEN = str.maketrans("\xa0", " ", "\xad\u200b\u200e\u200f\u2060\ufeff")


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """A heading's standard name, whatever its case and spacing. "Paraphrase 2" is one of `paraphrases`."""
    plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).lower())
    if (numbered := _STANDARD.get(plain.rstrip("0123456789"))) in _LISTS:
        return str(numbered)
    return _STANDARD.get(plain, heading.strip())


@dataclass(frozen=True)
class Row:
    """A row's cells as (heading, value), and its place ("facts.csv, row 7") for messages."""

    place: str
    cells: list[tuple[str, Any]]

    @classmethod
    def of(cls, place: str, record: object) -> "Row":
        if isinstance(record, str):
            record = {"text": record}
        elif is_blank(record):
            record = {}
        if not isinstance(record, Mapping):
            raise ValueError(f"{place}: expected a text or a row with named columns, not {record!r:.60}.")
        return cls(place, [(str(heading), value) for heading, value in record.items()])

    @property
    def columns(self) -> set[str]:
        return {column_name(heading) for heading, _ in self.cells}

    @property
    def empty(self) -> bool:
        return all(is_blank(value) for _, value in self.cells)

    def text(self, column: str) -> str | None:
        """The column's text, or None where it is blank or absent."""
        values = {as_text(value, column) for value in self._values(column)}
        if len(values) > 1:
            headings = [heading for heading, _ in self.cells if column_name(heading) == column]
            raise ValueError(f"the columns {headings} all mean {column}, and they differ. Keep one.")
        return next(iter(values), None)

    def items(self, column: str) -> list[Any]:
        """The entries of a column that holds lists, and of its numbered copies."""
        return [
            item for value in self._values(column) for item in _as_list(value, column) if not is_blank(item)
        ]

    def _values(self, column: str) -> list[Any]:
        cells = [(heading, value) for heading, value in self.cells if column_name(heading) == column]
        proper = [(heading, value) for heading, value in cells if heading.strip().lower() not in _STAND_INS]
        return [value for _, value in proper or cells if not is_blank(value)]


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the file and row in front of whatever is found wrong with their content."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{place}: the field {error} is missing.") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{place}: a field isn't laid out as in the published format ({error}).") from error
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | np.ndarray):
        return not len(value)
    return pd.isna(value) is True


def as_text(value: object, column: str) -> str:
    """Text as it looks, or a number as it is typed: 1984, never 1984.0.

    Pasted text brings separate accents, odd spaces and soft hyphens, which are unseen but change tokens.
    """
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).translate(_UNSEEN).replace("\r\n", "\n").strip()
    if isinstance(value, Integral | Decimal | np.bool_):
        return str(value)
    if isinstance(value, float | np.floating):
        return np.format_float_positional(value, trim="-")
    raise ValueError(f"the {column} is {value!s:.60}, which is not text. Store it as text.")


def _as_list(value: object, column: str) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    text = as_text(value, column)
    if not re.fullmatch(r"""[\[(]\s*(?:["'{].*)?[\])]""", text, re.DOTALL):
        if "|" in text:
            raise ValueError(
                f'"|" may or may not separate the {column}. Put one on each line, or write ["a", "b"].'
            )
        return text.split("\n")
    # Python would join the texts of a printed NumPy array, which has no commas, into one.
    if re.search(r"""['"]\s+['"]""", text):
        raise ValueError(f'the list of {column} lacks commas. Write it as ["a", "b"].')
    try:
        return json.loads(text)
    except ValueError:
        try:
            return _as_list(ast.literal_eval(text), column)
        except (ValueError, SyntaxError) as error:
            raise ValueError(f'the list of {column} is broken. Write it as ["a", "b"].') from error
