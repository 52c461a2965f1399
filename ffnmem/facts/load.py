"""Load facts and rewrites from wherever they are kept."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ffnmem.facts.cells import located
from ffnmem.facts.entry import DUPLICATES, Dropped, Entry
from ffnmem.facts.fact import Fact
from ffnmem.facts.rewrite import Rewrite
from ffnmem.facts.selection import of_relations, sample
from ffnmem.facts.sources import Source, read_entries, source_name
from ffnmem.validation import check_count

logger = logging.getLogger("ffnmem")


def load_facts(
    source: Source,
    *,
    relations: str | Iterable[str] | None = None,
    language: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[Fact]:
    """Read facts, keep those of the given relations and language, and sample `limit` evenly over relations.

    `source` is "bundled", a table with `prompt` and `answer` (a file, a DataFrame, a `datasets` dataset,
    or a hub id with its `split`), or the file or folder of a published set such as ParaRel, CounterFact,
    KnowEdit or RAVEL. `columns` gives a table's own headings, as in {"answer": "Ans"}. A text file's
    `encoding` is detected unless it is given. Exact duplicates, empty rows and relations without templates
    are dropped, and counted in the log.
    """
    _check_options(language, limit, seed)
    dropped = Dropped()
    entries = read_entries(source, dropped, language, split, columns, encoding)
    distinct = _distinct(_true_facts(entries, dropped), dropped)
    _report(source, len(distinct), "fact", dropped)
    if stray := [
        e for e in distinct if e.fact.subject and not any(e.fact.subject in p for p in e.fact.prompts)
    ]:
        logger.warning(
            "%s: the subject %r is in none of its prompts, so the fact can't be traced or edited. %s in all.",
            stray[0].place,
            stray[0].fact.subject,
            f"{len(stray):,} such",
        )
    return sample(of_relations([entry.fact for entry in distinct], relations), limit, seed)


def load_rewrites(
    source: Source,
    *,
    relations: str | Iterable[str] | None = None,
    language: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[Rewrite]:
    """Read CounterFact, zsRE, KnowEdit, CKnowEdit, MQuAKE or a table with a `new_answer` column.

    The options are those of `load_facts`, but `limit` and `relations` take the rewrites of a case together.
    Rows whose new answer is blank or is the old one ask for no change, so they too are dropped and counted.
    """
    _check_options(language, limit, seed)
    dropped = Dropped()
    entries = _distinct(read_entries(source, dropped, language, split, columns, encoding), dropped)
    if entries and not any(entry.new_answer for entry in entries):
        raise ValueError(f"{source_name(source)} gives no new answers. Add a new_answer column.")
    rewrites = {}
    for entry in entries:
        if not entry.new_answer:
            dropped["rows without a new answer"] += 1
        elif entry.new_answer == entry.fact.answer and not entry.insertion:
            dropped["rows whose new answer is the old one"] += 1
        else:
            with located(entry.place):
                rewrites[entry.fact] = Rewrite(
                    entry.fact,
                    entry.new_answer,
                    neighbors=entry.neighbors,
                    new_aliases=entry.new_aliases,
                    portability=entry.portability,
                    case=entry.case,
                    insertion=entry.insertion,
                )
    _report(source, len(rewrites), "rewrite", dropped)
    case = {fact: rewrite.case or fact for fact, rewrite in rewrites.items()}
    leaders = {case[fact]: fact for fact in of_relations(list(rewrites), relations)}
    chosen = {case[fact] for fact in sample(list(leaders.values()), limit, seed)}
    return [rewrite for fact, rewrite in rewrites.items() if case[fact] in chosen]


def _true_facts(entries: Iterable[Entry], dropped: Dropped) -> Iterator[Entry]:
    """Each entry as the fact that its source holds true."""
    for entry in entries:
        if entry.correction and entry.new_answer:
            fact = replace(entry.fact, answer=entry.new_answer, aliases=entry.new_aliases)
            yield Entry(entry.place, fact, numbered=entry.numbered)
        elif entry.insertion or entry.correction:
            dropped["rows with no true answer, which are for load_rewrites"] += 1
        else:
            yield Entry(entry.place, entry.fact, numbered=entry.numbered)


def _check_options(language: str | None, limit: int | None, seed: int) -> None:
    if not isinstance(language, str | None):
        raise ValueError(f'language must be one code, such as "en", not {language!r}.')
    if limit is not None:
        check_count("limit", limit)
    check_count("seed", seed, minimum=0)


def _distinct(entries: Iterable[Entry], dropped: Dropped) -> list[Entry]:
    """The first of each set of equal entries, with the aliases of all. An id must name one entry."""
    seen: dict[tuple[object, ...], str] = {}
    by_id: dict[str, Entry] = {}
    for entry in entries:
        fact = entry.fact
        fields = vars(fact) | ({"id": None, "aliases": None} if entry.numbered else {})
        content = (*fields.values(), *(vars(entry) | {"place": None, "fact": None}).values())
        if content in seen:
            dropped[DUPLICATES] += 1
            first = by_id[seen[content]]
            merged = replace(first.fact, aliases=[*first.fact.aliases, *fact.aliases])
            by_id[seen[content]] = replace(first, fact=merged)
        elif (first := by_id.setdefault(fact.id, entry)) is not entry:
            raise ValueError(f"{entry.place}: the fact {fact.id!r} is given differently at {first.place}.")
        seen.setdefault(content, fact.id)
    return list(by_id.values())


def _report(source: Source, count: int, what: str, dropped: Dropped) -> None:
    reasons = "; ".join(f"{reason}: {number:,}" for reason, number in dropped.items() if number)
    left_out = f" Dropped {reasons}." if reasons else ""
    if not count:
        raise ValueError(f"{source_name(source)} holds no {what}s.{left_out}")
    level = logging.WARNING if reasons else logging.INFO
    logger.log(
        level, "%s: read %s %s.%s", source_name(source), f"{count:,}", what + "s" * (count > 1), left_out
    )
