"""Turn a file's bytes into lines of text."""

import bz2
import gzip
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

_PACKED: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SAMPLE_BYTES = 100_000
# The confidence that chardet must reach. Damaged UTF-8 scores lower, and one accented letter higher.
_LEAST_CONFIDENCE = 0.02
# A word of nothing but accented letters and signs, as when 巴黎 in GBK is read as °ÍÀè.
_SIGN = "[\xa1-\u02ff\u2010-\u22ff◊πΩ]"
_GARBLED = re.compile(rf"(?<!\w)(?<!{_SIGN})(?![«»\u2010-\u2026]+(?!{_SIGN})){_SIGN}{{2,}}+(?!\w)")
_NAME_IT = 'Name its encoding, as in encoding="gbk" or --encoding gbk, or save it as UTF-8.'


def suffix(path: Path) -> str:
    """The kind of file, packed or not: ".csv" for facts.CSV.gz."""
    return Path(path.stem if path.suffix.lower() in _PACKED else path).suffix.lower()


class TextFile:
    """A text file. If no encoding is given, chardet detects it from the first bytes that aren't ASCII."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding = path, encoding
        if encoding is None:
            self._detect()

    def lines(self, longest: int = -1) -> Iterator[str]:
        """The lines with their breaks, in parts of at most `longest` characters."""
        with self._open("rt") as file:
            while line := file.readline(longest):
                if "\0" in line:
                    raise ValueError(
                        f"{self.path} holds a NUL character, so it is not text in {self.encoding}."
                    )
                yield line.removeprefix("\ufeff")

    def _detect(self) -> None:
        with self._open("rb") as file:
            while (sample := file.read(_SAMPLE_BYTES)) and sample.isascii() and b"\0" not in sample:
                pass
            sample += file.read(_SAMPLE_BYTES)
        found = chardet.detect(sample, prefer_superset=True, compat_names=False, no_match_encoding=None)
        self.encoding = found["encoding"] or ""
        if not self.encoding.startswith("utf-8"):
            text = sample.decode(self.encoding or "ascii", "ignore")
            garbled = _GARBLED.search(text) and not self.encoding.startswith("utf")
            if garbled or not self.encoding or found["confidence"] < _LEAST_CONFIDENCE:
                raise ValueError(
                    f"{self.path} is damaged, or not text, or its encoding is unclear. {_NAME_IT}"
                )
            note = "%s: read as %s, which gives %r. If that is wrong, pass encoding= or --encoding."
            word = re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", text)
            logging.getLogger("ffnmem").warning(
                note, self.path, self.encoding, word[0] if word else text[:20]
            )

    @contextmanager
    def _open(self, mode: str) -> Iterator[IO[Any]]:
        try:
            with _PACKED.get(self.path.suffix.lower(), open)(self.path, mode, encoding=self.encoding) as file:
                yield file
        except UnicodeError as error:
            raise ValueError(f"{self.path} is not text in {self.encoding}. {_NAME_IT}") from error
        except (OSError, EOFError, LookupError, TypeError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(
                f"{self.path} can't be read: {getattr(error, 'strerror', 0) or error}."
            ) from error
