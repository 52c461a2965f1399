"""The warnings of a job's chunks, said once for the whole job."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ffnmem.facts.fact import Fact, skipped_prompts
from ffnmem.facts.wording import ANSWER_FIRST

_PARTICULARS = re.compile(r"\d+|'.*'|\".*\"")


def merged(messages: Iterable[tuple[int, str]], items: Sequence[object], chunks: int) -> Iterator[str]:
    """One line for each kind of message. A message comes with the size of its chunk of `items`."""
    facts = [item for item in items if isinstance(item, Fact)]
    kinds = defaultdict(list)
    for size, message in messages:
        kinds[ANSWER_FIRST if ANSWER_FIRST in message else _PARTICULARS.sub("", message)].append(
            (size, message)
        )
    for kind, alike in kinds.items():
        if kind == ANSWER_FIRST and facts:
            # Counted anew, since a chunk that skips nothing is silent, and so is one that was saved earlier.
            yield skipped_prompts(facts)
        else:
            yield f"In {len(alike)} of {chunks} chunks, for example: {max(alike)[1]}"
