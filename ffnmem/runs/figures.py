"""A run's figures: PNG and vector PDF, with the recipe that redraws those of `ffnmem.plot`."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from ffnmem import plot
from ffnmem.plot.theme import add_chinese
from ffnmem.runs import ledger, manifest, store, tables
from ffnmem.runs.layout import figure_path

DPI = 170
FIRST_CJK = "\u2e80"


def save(folder: Path, listed: manifest.Manifest, name: str, drawn: Axes | Figure) -> None:
    if not isinstance(drawn, Axes | Figure):
        raise ValueError(f"Expected a matplotlib Figure or Axes, not {type(drawn).__name__}.")
    figure: Any = drawn.get_figure(root=True)
    add_chinese(figure)
    try:
        ledger.write(folder, listed, figure_path(folder, name), _rendered(figure, "png", dpi=DPI))
        # Publishers want TrueType (42), but the Chinese font has PostScript outlines, which need Type 3.
        chinese = any(char >= FIRST_CJK for text in figure.findobj(Text) for char in text.get_text())
        with mpl.rc_context({"pdf.fonttype": 3 if chinese else 42}):
            vector = _rendered(figure, "pdf", dpi=300, metadata={"CreationDate": None})
        ledger.write(folder, listed, figure_path(folder, name, "pdf"), vector)
    finally:
        plt.close(figure)


def _rendered(figure: Figure, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, bbox_inches="tight", **options)
    return buffer.getvalue()


def draw_and_record(
    folder: Path, listed: manifest.Manifest, name: str, draw: Callable[..., Any], arguments: dict[Any, Any]
) -> dict[str, Any]:
    """Save the figure of `draw`, and return the manifest's note of how to draw it again, if that is possible.

    `arguments` has the positional ones by number. The recipe is a file of its own, since options such as a
    title can quote the data.
    """
    save(folder, listed, name, _call(folder, listed, draw, arguments))
    named = arguments.get(0)
    source = {"table": [named, tables.hash_of(listed, named)]} if isinstance(named, str) else {}
    function = getattr(draw, "__name__", "")
    if function not in dir(plot) or getattr(plot, function) is not draw:
        return source
    frames = {key: value for key, value in arguments.items() if isinstance(value, pd.DataFrame)}
    try:
        plain = json.dumps([[key, None if key in frames else value] for key, value in arguments.items()])
    except TypeError:
        return source
    files = {"json": plain.encode()} | {f"{key}.parquet": store.to_parquet(frames[key]) for key in frames}
    inputs = {
        suffix: ledger.write(folder, listed, figure_path(folder, name, suffix), content)
        for suffix, content in files.items()
    }
    return source | {"plot": function, "inputs": inputs}


def refresh(folder: Path, listed: manifest.Manifest) -> None:
    """Redraw the figures whose named table has changed since they were drawn."""
    for name, entry in listed["figures"].items():
        table, drawn_from = entry.get("table", (None, None))
        if (now := tables.hash_of(listed, table)) not in (None, drawn_from):
            if "plot" not in entry:
                raise ValueError(f"The table {table!r} has changed. Draw {name!r} again, or forget it.")
            redraw(folder, listed, name)
            entry["table"] = [table, now]


def redraw(folder: Path, listed: manifest.Manifest, name: str) -> None:
    entry = listed["figures"][name]
    if entry.get("plot") not in dir(plot):
        return

    def read(suffix: str) -> bytes:
        return ledger.read_checked(figure_path(folder, name, suffix), entry["inputs"][suffix])

    arguments = {
        key: store.from_parquet(read(f"{key}.parquet")) if f"{key}.parquet" in entry["inputs"] else value
        for key, value in json.loads(read("json"))
    }
    save(folder, listed, name, _call(folder, listed, getattr(plot, entry["plot"]), arguments))


def _call(
    folder: Path, listed: manifest.Manifest, draw: Callable[..., Any], arguments: dict[Any, Any]
) -> Any:
    values = [value for key, value in arguments.items() if isinstance(key, int)]
    if values and isinstance(values[0], str):
        values[0] = tables.load(folder, listed, values[0])
    return draw(*values, **{key: value for key, value in arguments.items() if isinstance(key, str)})
