"""Drawing that the figures share: curves with intervals, and labels that fit the room a panel has.

The room is the panel's cell in the figure's grid when it is drawn, so a figure adapts to a caller's axes.
"""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.transforms import offset_copy

from ffnmem.plot.inputs import Groups
from ffnmem.plot.theme import BLACK, PALETTE, fix_theme

# Sizes are in inches. At these widths, text stays legible in a paper's column and across its page.
COLUMN, PAGE = 3.7, 7.0
_MARGIN, _TITLE_AND_AXIS = 0.25, 1.1
_LARGEST_FONT, _SMALLEST_FONT = 8, 6

Style = dict[str, Any]
Legend = Mapping[str, Artist]


def coloured(groups: Groups) -> Iterator[tuple[pd.DataFrame, Style]]:
    """Each group's rows, with a style that overrides the figure's own colours if the table is divided."""
    for (label, rows), colour in zip(groups.items(), PALETTE, strict=False):
        yield rows, {"color": colour} if label else {}


def legend_of(groups: Groups, kinds: Mapping[str, Style]) -> dict[str, Artist]:
    """An entry for each group and each kind of line. If groups have the colours, the kinds are black."""
    colours = {label: Patch(color=c) for label, c in zip(groups, PALETTE, strict=False) if label}
    neutral: Style = {"color": BLACK} if colours else {}
    return colours | {name: Line2D([], [], markersize=3, **style | neutral) for name, style in kinds.items()}


def band(ax: Axes, summary: pd.DataFrame, x: str, **style: Any) -> None:
    """A line through the column `mean`, in a band from `low` to `high`."""
    rows = summary.sort_values(x)
    (line,) = ax.plot(rows[x], rows["mean"], markersize=3, **style)
    ax.fill_between(rows[x], rows["low"], rows["high"], color=line.get_color(), alpha=0.18, linewidth=0)


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Label rows 0, 1, … from the top. If they don't fit, the font shrinks, and then some are skipped."""
    lines = sum(label.count("\n") + 1 for label in labels)
    points = 72 * max(_room(ax)[1] - _TITLE_AND_AXIS, 0.5) / lines
    size = min(max(points / 1.2, _SMALLEST_FONT), _LARGEST_FONT)
    step = 1 + int(size * len(labels) / (points * lines))
    ax.set_yticks(range(len(labels))[::step], labels[::step], size=size)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def finish(ax: Axes, title: str, xlabel: str, ylabel: str, legend: Legend | None = None) -> Axes:
    """Set the labels, wrapped to fit the panel, and put the legend under the x axis, clear of the data."""
    texts = [ax.set_title(title, size=9), ax.set_xlabel(xlabel), ax.set_ylabel(ylabel)]
    fix_theme(ax)
    width, height = _room(ax)
    wrap(texts[2], max(height - _TITLE_AND_AXIS - 0.3 * bool(legend), 1))
    left, below = _inches(ax.yaxis)[0], _inches(ax.xaxis)[1]
    inner = max(width - _MARGIN - left, 1.6)
    # A colour bar or long labels in another panel can narrow this one.
    wrap(texts[0], inner - 0.2 * (len(ax.figure.axes) > 1))
    wrap(texts[1], inner)
    if legend:
        corner = offset_copy(ax.transAxes, ax.get_figure(root=True), x=-left, y=-below - 0.1)
        place: Style = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": corner}
        spacing: Style = {"columnspacing": 1, "handlelength": 2.2, "handletextpad": 0.5, "labelspacing": 0.3}
        for columns in range(min(len(legend), 4), 0, -1):
            drawn = ax.legend(legend.values(), legend, ncols=columns, borderaxespad=0, **place, **spacing)
            if _inches(drawn)[0] <= width - _MARGIN:
                break
    return ax


def wrap(text: Text, inches: float) -> None:
    """Break the text into lines no longer than `inches`. A note in brackets gets its own line."""
    whole, along = text.get_text(), int(text.get_rotation() == 90)
    parts, characters = re.split(r" (?=\([^(]*\)$)", whole), len(whole)
    while (length := _inches(text)[along]) > inches and characters > 8:
        characters = max(8, min(characters - 1, int(1.05 * characters * inches / length)))
        text.set_text("\n".join(textwrap.fill(part, characters) for part in parts))


def _room(ax: Axes) -> tuple[float, float]:
    """The width and height of the panel's cell, which holds the axes and their labels."""
    width, height = (float(pixels) / ax.figure.dpi for pixels in ax.figure.bbox.size)
    spec = ax.get_subplotspec()
    if spec is None:
        return width * ax.get_position().width, height * ax.get_position().height
    while spec is not None:
        grid: Any = spec.get_gridspec()
        widths, heights = grid.get_width_ratios(), grid.get_height_ratios()
        width *= sum(widths[n] for n in spec.colspan) / sum(widths)
        height *= sum(heights[n] for n in spec.rowspan) / sum(heights)
        spec = getattr(grid, "_subplot_spec", None)  # The cell of an outer grid, if this one is nested.
    return width, height


def _inches(artist: Any) -> tuple[float, float]:
    box, dpi = artist.get_tightbbox(), artist.figure.dpi
    return (0, 0) if box is None else (box.width / dpi, box.height / dpi)
