"""The look of every figure: Chinese with no system font, text never read as math, colour-blind colours.

A figure function is written as

    @themed
    def curve(table: DataFrame, *, ax: Axes | None = None) -> Axes:
        ax = axes(ax)

The theme touches only what that function draws, and stays with it wherever it is later shown or saved.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import matplotlib as mpl
import matplotlib.pyplot as plt
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.axis import Axis, Tick
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, LogitFormatter
from noto_cjk_sans_jp_regular import FONT_PATH

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#F0E442")
BLUE, RED, GREEN, ORANGE, PURPLE, SKY, BLACK, YELLOW = PALETTE
GREY = "#8C8C8C"
SEQUENTIAL = "Blues"
DIVERGING = "RdBu_r"

# Matplotlib draws a box from the last font for a glyph that the others lack, and warns unless it is listed.
FONTS = ["DejaVu Sans", "Noto Sans CJK JP", "Last Resort High-Efficiency"]
LANGUAGE = "zh-Hans"

_STYLE: dict[Any, Any] = {
    "font.family": FONTS,
    "font.size": 9,
    "text.language": LANGUAGE,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "figure.titlesize": 11,
    "figure.figsize": (6.4, 3.8),
    "figure.constrained_layout.use": True,
    "grid.color": "#E5E5E5",
    "image.cmap": SEQUENTIAL,
    "legend.frameon": False,
    "legend.fontsize": 8,
}

P = ParamSpec("P")
Drawn = TypeVar("Drawn", bound=Axes | Figure)


@contextmanager
def theme() -> Iterator[None]:
    """Matplotlib's settings for this package's figures, restored on leaving."""
    _register_fonts()
    with mpl.rc_context(_STYLE):
        yield


def themed(draw: Callable[P, Drawn]) -> Callable[P, Drawn]:
    """Run a function that returns an `Axes` or a `Figure` in the theme, and fix the theme on its result."""

    @wraps(draw)
    def in_theme(*args: P.args, **kwargs: P.kwargs) -> Drawn:
        with theme():
            drawn = draw(*args, **kwargs)
            fix_theme(drawn)
        return drawn

    return in_theme


def axes(ax: Axes | None, *, size: tuple[float, float] | None = None) -> Axes:
    """The caller's axes, or those of a new figure of `size` inches."""
    return plt.subplots(figsize=size)[1] if ax is None else ax


def add_chinese(figure: Figure) -> None:
    """Let a figure that was drawn outside the theme fall back on the theme's fonts."""
    _register_fonts()
    for text in figure.findobj(Text):
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *FONTS])))
        text.set_language(text.get_language() or LANGUAGE)


@cache
def _register_fonts() -> None:
    fontManager.addfont(str(FONT_PATH))
    # These fonts have one weight. Without a bold entry, each bold label logs a complaint.
    fallbacks = [font for font in fontManager.ttflist if font.name in FONTS[1:]]
    fontManager.ttflist.extend(replace(font, weight=700) for font in fallbacks)


def fix_theme(drawn: Axes | Figure) -> None:
    """Set the fonts on each text itself, since a caller's axes made some before the theme was in force."""
    for text in drawn.findobj(Text):
        text.set(fontfamily=FONTS, parse_math=False, usetex=False, language=LANGUAGE)
    for axis in drawn.findobj(Axis):
        axis.set_tick_params(which="both", labelfontfamily=FONTS)
        # Ticks are made while drawing, and a new one inherits neither parse_math nor language.
        for which in ("major", "minor"):
            setattr(axis, f"get_{which}_ticks", partial(_ticks, axis, which))


def _ticks(axis: Axis, which: str, numticks: int | None = None) -> list[Tick]:
    """The axis's ticks, with labels as plain text. Only a log axis's powers of ten are read as math."""
    ticks = getattr(type(axis), f"get_{which}_ticks")(axis, numticks)
    powers_of_ten = isinstance(getattr(axis, which).formatter, LogFormatter | LogitFormatter)
    for tick in ticks:
        for label in (tick.label1, tick.label2):
            label.set_parse_math(powers_of_ten)
            label.set_language(LANGUAGE)
    return ticks
