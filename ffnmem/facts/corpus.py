"""The one reader of ordinary text."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ffnmem.facts.bundled import DATA, bundled_languages
from ffnmem.facts.cells import Row, as_text, located
from ffnmem.facts.files import READERS, read_lines, read_rows
from ffnmem.facts.frames import frame_rows

Corpus = str | PathLike[str] | Iterable[str] | Iterable[Mapping[str, Any]]


def bundled_corpus(language: str | None = None) -> list[str]:
    """The package's model-written paragraphs. For None the languages alternate, so any part holds both."""
    pages = [
        (DATA / f"corpus_{code}.txt").read_text("utf-8").splitlines() for code in bundled_languages(language)
    ]
    return [paragraph for aligned in zip(*pages, strict=True) for paragraph in aligned]


def read_corpus(corpus: Corpus | None) -> Iterator[str]:
    """Stream a corpus's texts, without the blank ones and without the spaces around each.

    `corpus` is an iterable of texts, a text file (a line is a text), or a table with a `text` column: a
    file, a DataFrame or a `datasets` dataset, streaming or not. None gives the bundled corpus.
    """
    if corpus is None:
        return iter(bundled_corpus())
    if not isinstance(corpus, str | PathLike):
        return _not_blank(_texts(frame_rows(corpus, "The corpus")), "The corpus")
    path = Path(corpus).expanduser()
    try:
        found = path.is_file()
    except OSError:  # A long text is too long for a file's name.
        found = False
    if not found:
        raise ValueError(f"The corpus {str(corpus)!r:.200} names no file. To pass texts, put them in a list.")
    if path.suffix.lower() in READERS.keys() - {".txt"}:
        return _not_blank(_texts(read_rows(path, ["text"])), str(path))
    return _not_blank(read_lines(path), str(path))


def _texts(rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        with located(row.place):
            if "text" in row.columns or row.empty:
                texts = [row.text("text") or ""]
            elif "paragraphs" in row.columns:  # SQuAD's layout, which CMRC 2018 shares.
                texts = [paragraph["context"] for paragraph in row.items("paragraphs")]
            else:
                raise ValueError(f"there is no text column among {sorted(row.columns)}. Name one text.")
        yield from texts


def _not_blank(texts: Iterable[str], name: str) -> Iterator[str]:
    text = None
    for text in filter(None, (as_text(text, "text") for text in texts)):
        yield text
    if text is None:
        raise ValueError(f"{name} holds no text.")
