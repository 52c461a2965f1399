"""The package's own model-written facts, aligned between English and Simplified Chinese."""

import csv
import tomllib
from collections.abc import Iterator
from importlib.resources import files

from ffnmem.facts.fact import Fact
from ffnmem.facts.wording import fill_subject
from ffnmem.validation import check_choice

DATA = files("ffnmem.facts") / "data"
_LANGUAGES = {"en": "en", "zh": "zh", "zh-hans": "zh", "zh-cn": "zh"}


def bundled_languages(language: str | None) -> list[str]:
    """The bundled languages that match a language code. None matches both."""
    if language is None:
        return ["en", "zh"]
    code = str(language).lower().replace("_", "-")
    check_choice("language", code, _LANGUAGES)
    return [_LANGUAGES[code]]


def read_bundled(language: str | None) -> Iterator[Fact]:
    """Facts with ids like `capital/France/zh`, in the same order in each language."""
    relations = tomllib.loads((DATA / "facts.toml").read_text("utf-8"))["relations"]
    names = {row["en"]: row for row in csv.DictReader((DATA / "names.csv").read_text("utf-8").splitlines())}
    for code in bundled_languages(language):
        for relation, entry in relations.items():
            for answer, subjects in entry["subjects"].items():
                for subject in subjects:
                    prompt, *paraphrases = (fill_subject(text, names[subject][code]) for text in entry[code])
                    yield Fact(
                        prompt,
                        names[answer][code],
                        subject=names[subject][code],
                        relation=relation,
                        paraphrases=paraphrases,
                        language=code,
                        id=f"{relation}/{subject}/{code}",
                    )
