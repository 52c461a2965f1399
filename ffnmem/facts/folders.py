"""Published formats that keep templates and tuples in separate files.

A new one is a reader and an entry in `FOLDER_FORMATS`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ffnmem.facts.cells import Row, as_text, is_blank, located
from ffnmem.facts.columns import Header
from ffnmem.facts.entry import Dropped, Entry, all_rows
from ffnmem.facts.fact import Fact
from ffnmem.facts.files import read_document, read_rows, visible
from ffnmem.facts.text_files import TextFile
from ffnmem.facts.wording import ANSWER_MARK, SUBJECT_MARK, is_chinese
from ffnmem.validation import check_choice

# RAVEL's templates with these endings ask for an offset or a pronoun, which its tables don't hold.
_OTHER_QUESTION = {"Timezone": "UTC", "Gender": " for"}


@dataclass(frozen=True)
class Folder:
    """A set's folder, a pattern for those of its files that were asked for, and how to read them."""

    path: Path
    only: str
    language: str | None
    encoding: str | None
    dropped: Dropped

    def rows(self, path: Path) -> list[Row]:
        return all_rows(read_rows(path, Header([]), self.encoding), path, self.dropped)

    def document(self, path: Path) -> Any:
        return read_document(TextFile(path, self.encoding))

    def asked_for(self, pattern: str) -> list[Path]:
        return [path for path in visible(self.path, self.only) if path.match(pattern)]


def _pararel(folder: Folder) -> Iterator[Entry]:
    """Elazar et al. 2021. The id is the tuple's `uuid`."""
    templates = _patterns(folder, "pattern_data/graphs_json")
    return _crossed(folder, visible(folder.path, "trex_lms_vocab/*.jsonl"), templates, "en", "{uuid}")


def _mpararel(folder: Folder) -> Iterator[Entry]:
    """Fierro and Søgaard 2022. Ids hold the Wikidata ids, so languages differ only in the ending."""
    codes = [path.name for path in visible(folder.path / "tuples", "*") if path.is_dir()]
    if folder.language is not None:
        check_choice("language", folder.language.lower(), codes)
        codes = [folder.language.lower()]
    for code in codes:
        templates, files = (
            _patterns(folder, f"patterns/{code}"),
            visible(folder.path, f"tuples/{code}/*.jsonl"),
        )
        yield from _crossed(folder, files, templates, code, "{relation}/{sub_uri}/{obj_uri}/" + code)


def _lama(folder: Folder) -> Iterator[Entry]:
    """Petroni et al. 2019: T-REx, with one template per relation. The id is the tuple's `uuid`."""
    templates = {}
    for row in folder.rows(folder.path / "relations.jsonl"):
        with located(row.place):
            templates[dict(row.cells)["relation"]] = [_template(dict(row.cells)["template"])]
    return _crossed(folder, visible(folder.path, "TREx/*.jsonl"), templates, "en", "{uuid}")


def _bear(folder: Folder) -> Iterator[Entry]:
    """Wiland et al. 2024. Its aliases are of the subject, so they are not the fact's."""
    path = folder.path / "metadata_relations.json"
    relations = folder.document(path)
    with located(str(path)):
        templates = {name: list(map(_template, about["templates"])) for name, about in relations.items()}
    return _crossed(folder, folder.asked_for("*.jsonl"), templates, "en", "{relation}/{sub_id}/{obj_id}")


def _ravel(folder: Folder) -> Iterator[Entry]:
    """Huang et al. 2024: a fact for each attribute of each entity, of any type."""
    for path in folder.asked_for("*_entity_attributes.json"):
        kind = path.name.removesuffix("_entity_attributes.json")
        prompts = path.with_name(f"{kind}_attribute_to_prompts.json")
        listed, entities = folder.document(prompts), folder.document(path)
        with located(str(prompts)):
            templates = {
                name: _ravel_templates(name, texts, folder.dropped) for name, texts in listed.items()
            }
        with located(str(path)):
            for entity, attributes in entities.items():
                for relation, value in attributes.items():
                    name, subject = (
                        f"{kind.removeprefix('ravel_')}/{relation}/{entity}",
                        as_text(entity, "entity"),
                    )
                    if fact := _ravel_fact(
                        name, subject, relation, value, templates.get(relation, []), folder.dropped
                    ):
                        yield Entry(f"{path}, {entity}", fact)


def _ravel_templates(attribute: str, texts: list[str], dropped: Dropped) -> list[str]:
    templates = []
    for text in dict.fromkeys(as_text(text, "template") for text in texts):
        if attribute in _OTHER_QUESTION and text.endswith(_OTHER_QUESTION[attribute]):
            dropped[f"templates of {attribute} that ask for something else"] += 1
        elif "%s" not in text or SUBJECT_MARK.search(text) or ANSWER_MARK.search(text):
            dropped["templates that lack %s or hold text that reads as a mark"] += 1
        else:
            templates.append(text.replace("%s", "[X]").replace("%%", "%"))
    return templates


def _ravel_fact(
    name: str, subject: str, relation: str, value: Any, templates: list[str], dropped: Dropped
) -> Fact | None:
    """Several right answers are joined by bare commas, and the later ones become aliases."""
    named = re.compile(rf"\b{re.escape(subject)}(?!\w)")
    prompts = [text for text in templates if subject not in text or not named.search(text)]
    dropped["wordings whose worked example names the subject"] += len(templates) - len(prompts)
    if is_blank(value) or not prompts:
        dropped["attributes without a value or a template"] += 1
        return None
    values = value if isinstance(value, list) else re.split(r",(?!\s|\d{3}\b)", as_text(value, relation))
    answer, *aliases = (as_text(text, relation) for text in values if not is_blank(text))
    return Fact(
        prompts[0],
        answer,
        subject=subject,
        relation=relation,
        paraphrases=prompts[1:],
        language="en",
        aliases=aliases,
        id=name,
    )


def _patterns(folder: Folder, part: str) -> dict[str, list[str]]:
    templates = {}
    for path in visible(folder.path / part, "*.jsonl"):
        listed = []
        for row in folder.rows(path):
            with located(row.place):
                listed.append(_template(dict(row.cells)["pattern"]))
        templates[path.stem] = list(dict.fromkeys(listed))
        folder.dropped["duplicate templates"] += len(listed) - len(templates[path.stem])
    return templates


def _template(text: object) -> str:
    """A template without the spaces that machine translation left around the marks in Chinese."""
    template = as_text(text, "template")
    if "[X]" not in template or template.count("[Y]") != 1:
        raise ValueError(f"the template {template!r} needs [X] and one [Y].")
    return re.sub(r"\s*(\[[XY]\])\s*", r"\1", template) if is_chinese(template) else template


def _crossed(
    folder: Folder, files: list[Path], templates: dict[str, list[str]], language: str, name: str
) -> Iterator[Entry]:
    """A fact for each subject and object, worded by its relation's templates. `name` is the id's format."""
    for path in files:
        relation, rows = path.stem, folder.rows(path)
        if not templates.get(relation):
            folder.dropped[f"facts of {relation} ({language}), which has no templates"] += len(rows)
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
            # Two Wikidata entities may share a label, so rows with entity ids are not duplicates.
            yield Entry(row.place, fact, numbered=not record.keys() & {"sub_uri", "sub_id"})


# Each format's name, what its folder holds, and its reader. A file of the first pattern can be read alone.
FOLDER_FORMATS: dict[str, tuple[list[str], Callable[[Folder], Iterator[Entry]]]] = {
    "ParaRel": (["trex_lms_vocab", "pattern_data"], _pararel),
    "mParaRel": (["tuples", "patterns"], _mpararel),
    "LAMA T-REx": (["TREx", "relations.jsonl"], _lama),
    "BEAR": (["*.jsonl", "metadata_relations.json"], _bear),
    "RAVEL": (["*_entity_attributes.json", "*_attribute_to_prompts.json"], _ravel),
}
