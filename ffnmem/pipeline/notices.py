"""The warnings of a job's chunks, said once for the whole job."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ffnmem.facts.fact import Fact
from ffnmem.facts.wording import fill

_SKIPPED = re.compile(r"(?:Skipped \d+ of \d+ prompts|No prompt is usable, .* for one): (?P<reason>.*)")
_PARTICULARS = re.compile(r"\d+|'.*'|\".*\"")


def merged(messages: Iterable[tuple[int, str]], items: Sequence[object], chunks: int) -> Iterator[str]:
    """One line for each kind of message. A message comes with the size of its chunk of `items`."""
    kinds = defaultdict(list)
    for size, message in messages:
        found = _SKIPPED.fullmatch(message)
        kinds[found["reason"] if found else _PARTICULARS.sub("", message)].append((size, message))
    for alike in kinds.values():
        example = max(alike)[1]
        if (found := _SKIPPED.fullmatch(example)) and any(skipped := _answers_first(items)):
            yield f"Skipped {sum(skipped)} of {len(skipped)} prompts: {found['reason']}"
        else:
            yield f"In {len(alike)} of {chunks} chunks, for example: {example}"


def _answers_first(items: Sequence[object]) -> list[bool]:
    """Counted anew, since a chunk that skips nothing is silent, and so is one that was saved earlier."""
    return [
        fill(prompt, fact.answer, fact.subject).answer_first
        for fact in items
        if isinstance(fact, Fact)
        for prompt in (fact.prompt, *fact.paraphrases)
    ]
