import io
import logging
import pickle

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest
from matplotlib.ticker import FuncFormatter

from ffnmem.plot.theme import axes, themed

pytestmark = pytest.mark.filterwarnings("error")
BROKEN_MATH = r"$\nosuchcommand{$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@themed
def labelled(text, *, ax=None):
    ax = axes(ax)
    ax.plot([1, 1000], [0, 1], label=text)
    ax.set_xscale("log")
    ax.set_title(text, weight="bold")
    ax.set_xlabel(text)
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, position: text))
    ax.legend()
    return ax


def pixels(ax):
    buffer = io.BytesIO()
    ax.figure.savefig(buffer, format="raw", dpi=40)
    return buffer.getvalue()


@pytest.mark.parametrize("own_axes", [False, True])
def test_text_stays_text_when_saved_outside_the_theme(own_axes, caplog):
    before = dict(mpl.rcParams)
    ax = labelled(f"巴黎 {BROKEN_MATH} 🦀 ส", ax=plt.subplots()[1] if own_axes else None)
    ax.locator_params(axis="y", nbins=25)
    with caplog.at_level(logging.WARNING):
        pixels(ax)
    assert not caplog.records
    assert {**mpl.rcParams, "backend": None} == {**before, "backend": None}
    assert all(label.get_language() == "zh-Hans" for label in ax.get_yticklabels())


def test_chinese_has_glyphs_of_its_own():
    assert pixels(labelled("巴黎")) != pixels(labelled("柏林"))
    assert pixels(labelled("กก")) == pixels(labelled("ขข"))


def test_a_log_axis_keeps_its_powers_of_ten():
    assert all(label.get_parse_math() for label in labelled("x").get_xticklabels())


def test_a_themed_figure_can_be_copied():
    ax = themed(lambda: axes(None))()
    assert pixels(pickle.loads(pickle.dumps(ax))) == pixels(ax)
