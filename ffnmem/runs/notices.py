"""The warnings of a job's chunks, held back and said once for the whole job."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ffnmem.facts.fact import Fact, skipped_prompts

Notices = dict[str, str]
"""One chunk's warnings: a message for each template."""

SKIPPED = "skipped prompts"


@contextmanager
def held_back() -> Iterator[Notices]:
    notices: Notices = {}

    def hold(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            template = SKIPPED if getattr(record, "skipped_prompts", False) else str(record.msg)
            notices.setdefault(template, record.getMessage())
        return record.levelno != logging.WARNING

    logger = logging.getLogger("ffnmem")
    logger.addFilter(hold)
    try:
        yield notices
    finally:
        logger.removeFilter(hold)


def merged(sized: Sequence[tuple[int, Notices]], items: Sequence[object], chunks: int) -> Iterator[str]:
    """One line for each template. Each chunk's notices come with its number of `items`."""
    facts = [item for item in items if isinstance(item, Fact)]
    by_template = defaultdict(list)
    for size, notices in sized:
        for template, message in notices.items():
            by_template[template].append((size, message))
    for template, alike in by_template.items():
        if chunks == 1:
            yield alike[0][1]
        elif template == SKIPPED and facts:
            # Counted anew, since a chunk that skips nothing is silent, and so is one that was saved earlier.
            yield skipped_prompts(facts)
        else:
            yield f"In {len(alike)} of {chunks} chunks, for example: {max(alike)[1]}"
