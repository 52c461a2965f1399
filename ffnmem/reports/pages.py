"""A report as Markdown and as one offline HTML page. Users' text stays text in both."""

import base64
import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

import jinja2
import pandas as pd
from fontTools import subset
from noto_cjk_sans_jp_regular import FONT_PATH

# A longer summary is linked from the README, and not printed in it.
README_ROWS = 15
SIGNATURE = "<!-- Written by ffnmem, which replaces this file each time it reports. -->"


@dataclass(frozen=True)
class Section:
    """A heading, paragraphs of plain text, and the names of the figures, blocks and tables to `show`."""

    title: str
    text: str | Sequence[str] = ()
    show: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", paragraphs(self.text))
        object.__setattr__(self, "show", paragraphs(self.show))


def paragraphs(text: str | Iterable[str]) -> list[str]:
    return [text] if isinstance(text, str) else list(text)


def render(context: dict[str, Any]) -> tuple[str, str]:
    """The README and the page."""
    sections = [own | {"exhibits": list(map(_tidied, own["exhibits"]))} for own in context["sections"]]
    context = context | {"sections": sections, "provenance": _grouped(context["provenance"])}
    script = template("page.js").render()
    page = template("report.html").render(
        context, script=script, script_hash=as_base64(hashlib.sha256(script.encode()).digest())
    )
    readme = template("README.md").render(context, signature=SIGNATURE, limit=README_ROWS)
    return readme, page.replace("/* font */", _font_face(page), 1)


def _tidied(exhibit: dict[str, Any]) -> dict[str, Any]:
    """A table without the columns that are empty in every row shown."""
    rows = exhibit.get("rows", ())
    kept = [n for n in range(len(rows[0])) if any(_cell(row[n]) for row in rows)] if rows else []
    if not kept:
        return exhibit
    columns, *rows = ([row[n] for n in kept] for row in (exhibit["columns"], *rows))
    return exhibit | {"columns": columns, "rows": rows}


def _grouped(provenance: list[list[str]]) -> list[list[str]]:
    """Results with the same verb, model, inputs and options share a row."""
    names: dict[tuple[str, ...], list[str]] = {}
    for name, *origin in provenance:
        names.setdefault(tuple(origin), []).append(name)
    return [[", ".join(own), *origin] for origin, own in names.items()]


def _cell(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{value:.0f}" if 1000 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)


def _markdown(text: object) -> str:
    """Text that Markdown shows as it is, on one line: no tag, link, emphasis, formula or table cell."""
    text = re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"\r\n|[\r\n]", " ", text).strip()
    return re.sub(r"^(\d*)([-+.)])(?=[-\s]|$)", r"\1\\\2", text)


def _font_face(page: str) -> str:
    """The page's Chinese characters as an embedded font, for a reader whose system has none."""
    characters = set(re.findall(r"[\u2e80-\uffef]", page))
    if not characters:
        return ""
    options = subset.Options(flavor="woff", layout_features=["locl"], hinting=False)
    subsetter = subset.Subsetter(options)
    subsetter.populate(text="".join(characters))
    buffer = io.BytesIO()
    with subset.load_font(str(FONT_PATH), options, dontLoadGlyphNames=True) as font:
        subsetter.subset(font)
        subset.save_font(font, buffer, options)
    source = f"data:font/woff;base64,{as_base64(buffer.getvalue())}"
    return f"@font-face {{ font-family: Embedded; unicode-range: U+2E80-FFEF; src: url({source}) }}"


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def template(name: str) -> jinja2.Template:
    return _templates().get_template(name)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ffnmem.reports"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"cell": _cell, "md": _markdown}
    return templates
