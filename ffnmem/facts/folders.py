"""Published formats that keep templates and tuples in separate files, one of each per relation.

A new one is a reader and an entry in `FOLDER_FORMATS`.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ffnmem.facts.cells import Row, as_text, located
from ffnmem.facts.entry import Dropped, Entry
from ffnmem.facts.fact import Fact
from ffnmem.facts.files import all_rows, read_rows, visible
from ffnmem.facts.wording import is_chinese
from ffnmem.validation import check_choice


def _pararel(folder: Path, language: str | None, dropped: Dropped) -> Iterator[Entry]:
    """Elazar et al. 2021. The id is the tuple's `uuid`."""
    templates = _patterns(folder / "pattern_data" / "graphs_json", dropped)
    return _crossed(folder / "trex_lms_vocab", templates, "en", "{uuid}", dropped)


def _mpararel(folder: Path, language: str | None, dropped: Dropped) -> Iterator[Entry]:
    """Fierro and Søgaard 2022. Ids hold the Wikidata ids, so languages differ only in the ending."""
    codes = [path.name for path in visible(folder / "tuples", "*") if path.is_dir()]
    if language is not None:
        check_choice("language", language.lower(), codes)
        codes = [language.lower()]
    for code in codes:
        templates = _patterns(folder / "patterns" / code, dropped)
        name = "{relation}/{sub_uri}/{obj_uri}/" + code
        yield from _crossed(folder / "tuples" / code, templates, code, name, dropped)


def _lama(folder: Path, language: str | None, dropped: Dropped) -> Iterator[Entry]:
    """Petroni et al. 2019: T-REx, with one template per relation. The id is the tuple's `uuid`."""
    templates = {}
    for row in _rows(folder / "relations.jsonl", dropped):
        with located(row.place):
            templates[dict(row.cells)["relation"]] = [_template(row, "template")]
    return _crossed(folder / "TREx", templates, "en", "{uuid}", dropped)


def _rows(path: Path, dropped: Dropped) -> list[Row]:
    return all_rows(read_rows(path), path, dropped)


def _patterns(folder: Path, dropped: Dropped) -> dict[str, list[str]]:
    templates = {}
    for path in visible(folder, "*.jsonl"):
        listed = []
        for row in _rows(path, dropped):
            with located(row.place):
                listed.append(_template(row, "pattern"))
        templates[path.stem] = list(dict.fromkeys(listed))
        dropped["duplicate templates"] += len(listed) - len(templates[path.stem])
    return templates


def _template(row: Row, field: str) -> str:
    """A template without the spaces that machine translation left around the marks in Chinese."""
    template = as_text(dict(row.cells)[field], field)
    if "[X]" not in template or template.count("[Y]") != 1:
        raise ValueError(f"the template {template!r} needs [X] and one [Y].")
    return re.sub(r"\s*(\[[XY]\])\s*", r"\1", template) if is_chinese(template) else template


def _crossed(
    folder: Path, templates: dict[str, list[str]], language: str, name: str, dropped: Dropped
) -> Iterator[Entry]:
    """Each tuple with its relation's templates. `name` makes the id from the tuple's fields."""
    for path in visible(folder, "*.jsonl"):
        relation, rows = path.stem, _rows(path, dropped)
        if not templates.get(relation):
            dropped[f"facts of {relation} ({language}), which has no templates"] += len(rows)
            continue
        prompt, *paraphrases = templates[relation]
        for row in rows:
            record = dict(row.cells, relation=relation)
            with located(row.place):
                fact = Fact(
                    prompt,
                    as_text(record["obj_label"], "answer"),
                    subject=as_text(record["sub_label"], "subject"),
                    relation=relation,
                    paraphrases=paraphrases,
                    language=language,
                    id=name.format_map(record),
                )
            # Two Wikidata entities may share a label, and they are still two.
            yield Entry(row.place, fact, numbered="sub_uri" not in record)


# Each format's name, what its folder holds, and its reader.
FOLDER_FORMATS: dict[str, tuple[list[str], Callable[[Path, str | None, Dropped], Iterator[Entry]]]] = {
    "ParaRel": (["trex_lms_vocab", "pattern_data"], _pararel),
    "mParaRel": (["tuples", "patterns"], _mpararel),
    "LAMA T-REx": (["TREx", "relations.jsonl"], _lama),
}
