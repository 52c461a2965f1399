"""A user's own table: `prompt` and `answer`, and optional columns."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pandas.api.types import is_list_like

from ffnmem.facts.cells import Row, as_text, entries_of, is_blank, located
from ffnmem.facts.columns import column_name
from ffnmem.facts.entry import DUPLICATES, Dropped, Entry
from ffnmem.facts.fact import Fact

REQUIRED = [{"prompt", "answer"}, {"prompt", "new_answer"}]
_SHARED = ("answer", "subject", "relation", "language", "against", "new_answer")


def read_table(rows: list[Row], dropped: Dropped) -> Iterator[Entry]:
    """Rows that share an id are one fact: the first gives its prompt, the others its paraphrases."""
    insertion = not any("answer" in row.columns for row in rows)
    groups: dict[str | int, list[Row]] = {}
    for number, row in enumerate(rows):
        with located(row.place):
            groups.setdefault(row.text("id") or number, []).append(_one_answer(row))
    for group in groups.values():
        yield _entry(group, insertion, dropped)


def _one_answer(row: Row) -> Row:
    """Of a list of answers, the first is the answer and the others are its aliases."""
    cells = []
    for heading, value in row.cells:
        aliases = {"answer": "aliases", "new_answer": "new_aliases"}.get(column_name(heading))
        listed = (
            re.fullmatch(r"""(?s)\s*\[\s*["'].*\]\s*""", value)
            if isinstance(value, str)
            else is_list_like(value)
        )
        if aliases and listed and not isinstance(value, Mapping) and not is_blank(value):
            first, *others = entries_of(value, "answers")
            cells += [(heading, first), (aliases, others)]
        else:
            cells.append((heading, value))
    return Row(row.place, cells)


def _entry(rows: list[Row], insertion: bool, dropped: Dropped) -> Entry:
    shared = _shared(rows)
    new_answer = shared.pop("new_answer", None)
    fields: dict[str, Any] = {"answer": (insertion and new_answer) or "", **shared}
    listed: dict[str, list[str]] = {"aliases": [], "new_aliases": []}
    prompts: dict[str, None] = {}
    neighbors: dict[Fact | str, None] = {}
    for row in rows:
        with located(row.place):
            own = [
                row.text("prompt") or "",
                *(as_text(text, "paraphrase") for text in row.items("paraphrases")),
            ]
            for column, texts in listed.items():
                texts += [as_text(text, "alias") for text in row.items(column)]
            # Checked row by row, so that a message names the row at fault.
            Fact(own[0], paraphrases=own[1:], aliases=listed["aliases"], **fields)
            known = len(prompts) + len(neighbors)
            prompts |= dict.fromkeys(own)
            neighbors |= dict.fromkeys(map(_neighbor, row.items("neighbors")))
            dropped[DUPLICATES] += len(prompts) + len(neighbors) == known
    prompt, *paraphrases = prompts
    fact = Fact(
        prompt, paraphrases=paraphrases, aliases=listed["aliases"], id=rows[0].text("id") or "", **fields
    )
    return Entry(
        rows[0].place, fact, new_answer, tuple(neighbors), tuple(listed["new_aliases"]), insertion=insertion
    )


def _shared(rows: list[Row]) -> dict[str, str]:
    """What the rows of one fact say of it. Each may leave blank what another gives."""
    shared: dict[str, str] = {}
    for row in rows:
        with located(row.place):
            for column in _SHARED:
                if (value := row.text(column)) and shared.setdefault(column, value) != value:
                    raise ValueError(
                        f"the {column} is {value!r}, but an earlier row with the id {row.text('id')!r} has "
                        f"{shared[column]!r}. Rows that share an id are one fact."
                    )
    return shared


def _neighbor(item: object) -> Fact | str:
    if isinstance(item, Mapping):
        row = Row.of("", item)
        return Fact(row.text("prompt") or "", row.text("answer") or "", subject=row.text("subject"))
    return as_text(item, "neighbor")
