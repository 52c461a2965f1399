"""Reading a corpus of ordinary text. Every `corpus=` argument goes through here."""

import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ffnmem.facts.bundled import DATA, bundled_languages
from ffnmem.facts.cells import Row, as_text, located
from ffnmem.facts.columns import Header
from ffnmem.facts.files import TABLES, read_rows
from ffnmem.facts.frames import frame_rows
from ffnmem.facts.text_files import TextFile, suffix

Corpus = str | PathLike[str] | Iterable[str] | Iterable[Mapping[str, Any]]

# Longer texts are cut into pieces, since tokenising takes about a hundred bytes of memory a character.
LONGEST = 100_000
# A piece is the rest of the text if that fits. Otherwise it ends at a space or Chinese stop, if it can.
_PIECE = re.compile(
    rf".{{1,{LONGEST}}}\Z|.{{{LONGEST // 2},{LONGEST}}}(?<=[\s。！？])|.{{{LONGEST}}}", re.DOTALL
)


def bundled_corpus(language: str | None = None) -> list[str]:
    """The package's model-written paragraphs. For None, English and Chinese ones alternate."""
    pages = [
        (DATA / f"corpus_{code}.txt").read_text("utf-8").splitlines() for code in bundled_languages(language)
    ]
    return [paragraph for aligned in zip(*pages, strict=True) for paragraph in aligned]


def read_corpus(
    corpus: Corpus | None, *, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> Iterator[str]:
    """Stream a corpus's texts, without the blank ones and without the spaces around each.

    `corpus` is an iterable of texts, a text file (a line is a text), or a table with a `text` column: a
    file, a DataFrame or a `datasets` dataset, streaming or not. None gives the bundled corpus. A text of more
    than 100,000 characters comes in pieces. `columns` and `encoding` are as in `load_facts`.
    """
    header = Header([{"text"}], columns)
    if corpus is None:
        return iter(bundled_corpus())
    if not isinstance(corpus, str | PathLike):
        return _not_blank(_texts(frame_rows(corpus, "The corpus"), header), "The corpus")
    path = Path(corpus).expanduser()
    try:
        found = path.is_file()
    except OSError:  # A text that was passed by mistake can exceed the limit on a file name's length.
        found = False
    if not found:
        raise ValueError(f"The corpus {str(corpus)!r:.200} names no file. To pass texts, put them in a list.")
    if suffix(path) in TABLES or columns:
        return _not_blank(_texts(read_rows(path, header, encoding), header), str(path))
    return _not_blank(_lines(TextFile(path, encoding)), str(path))


def _lines(file: TextFile) -> Iterator[str]:
    """A file's lines. A very long line is cut into pieces as it is read, to bound the memory."""
    rest = ""
    for part in file.lines(LONGEST):
        pieces = _PIECE.findall(rest + part)
        rest = pieces.pop() if pieces and not part.endswith("\n") else ""
        yield from pieces
    yield rest


def _texts(rows: Iterable[Row], header: Header) -> Iterator[str]:
    for given in rows:
        row = given.under(header)
        with located(row.place):
            if "text" in row.columns or given.empty:
                texts = [row.text("text") or ""]
            elif "paragraphs" in row.columns:  # SQuAD's layout, which CMRC 2018 shares.
                texts = [paragraph["context"] for paragraph in row.items("paragraphs")]
            else:
                raise ValueError(header.missing(dict(given.cells)))
        yield from (piece for text in texts for piece in _PIECE.findall(text))


def _not_blank(texts: Iterable[str], name: str) -> Iterator[str]:
    text = None
    for text in filter(None, (as_text(text, "text") for text in texts)):
        yield text
    if text is None:
        raise ValueError(f"{name} holds no text.")
