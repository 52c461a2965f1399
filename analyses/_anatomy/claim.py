"""A claim of the textbook, and its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ffnmem import Model, Section

CHINESE, ENGLISH = "google-bert/bert-base-chinese", "google-bert/bert-base-uncased"
Models = Mapping[str, Model]
CORPORA = {"en": "wikitext2/wiki.test.raw", "zh": "cmrc2018/cmrc2018_dev.json"}


def short(name: str) -> str:
    return name.partition("/")[2].removesuffix("-Instruct")


def language_of(name: str) -> str:
    return "zh" if name == CHINESE else "en"


@dataclass(frozen=True)
class Claim:
    """`tests` says of each part of the claim whether it passed. The claim holds if all did."""

    title: str
    tests: Mapping[str, bool]
    text: Sequence[str]
    show: Sequence[str]

    @property
    def verdict(self) -> str:
        passed = self.tests.values()
        return "holds" if all(passed) else "partly holds" if any(passed) else "fails"

    def section(self) -> Section:
        found = [f"This claim {self.verdict}."]
        found += [f"{test[0].upper()}{test[1:]}." for test, passed in self.tests.items() if passed]
        found += [f"It is not true that {test}." for test, passed in self.tests.items() if not passed]
        return Section(self.title, [" ".join(found), *self.text], self.show)
