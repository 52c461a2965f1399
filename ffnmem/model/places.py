"""The ways to name positions in a prompt, as `at=` and `sources=` take them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from ffnmem.validation import as_list, check_choice, check_count

Role = Literal["answer", "subject", "subject_last", "others", "all"]


@dataclass(frozen=True)
class Span:
    """The tokens that cover `text`, wherever it stands in the prompt."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise ValueError(f"A Span takes some of the prompt's text, not {self.text!r}.")


At = Role | Span | int | Iterable[int]


def as_place(at: At) -> Role | Span | tuple[int, ...]:
    """The checked and hashable form of `at`."""
    if isinstance(at, str):
        check_choice("at", at, get_args(Role))
    if isinstance(at, str | Span):
        return at
    for position in (positions := as_list(at)) or [None]:
        check_count("A position", position, minimum=0)
    return tuple(sorted(set(map(int, positions))))
