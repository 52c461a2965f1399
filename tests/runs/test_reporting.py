import csv
import html
import re
import shutil
import subprocess
import sys

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import ffnmem
from ffnmem import Run, Section, plot
from ffnmem.plot.theme import axes, themed
from ffnmem.reports.pages import _markdown
from tests.browser import needs_chromium, visit
from tests.runs.stand_ins import FACTS, StandIn, draw

TEXTS = ["<script>document.title='hit'</script>", "=1+1", "$x$", "a|b", "巴黎", "[a](b) *c*", "-2", "NA"]
TABLE = pd.DataFrame({"=text": TEXTS, "number": [10, 9, -1.5, None, 1e-7, 2, float("inf"), 3]})
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@themed
def bars(table, *, title="", ax=None):
    ax = axes(ax, size=(4, 2))
    ax.barh(table["=text"], range(len(table)))
    ax.set_title(title)
    return ax


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("report"))
    run.table("rows", draw, StandIn(), FACTS)
    run.save("texts", TABLE, summary=True)
    run.figure("图 1", bars(TABLE))
    run.html("card", "<b id='card'>card</b><script>document.title='hit'</script>")
    run.report(TEXTS[0], TEXTS, [Section("$x$ | y", "# Text", show=["图 1", "texts", "card"])])
    return run.folder


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made, tmp_path / "moved")


def test_the_csv_keeps_chinese_and_runs_no_formula(made):
    content = (made / "summaries/texts.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    rows = list(csv.reader(content.decode("utf-8-sig").splitlines()))
    assert [row[0] for row in rows] == [f"'{text}" if text[0] in "=-" else text for text in ["=text", *TEXTS]]
    assert rows[3][1] == "-1.5"
    pd.testing.assert_frame_equal(pd.read_parquet(made / "summaries/texts.parquet"), TABLE)


def test_the_readme_prints_summaries_and_no_other_rows(made):
    page = MARKDOWN.render((made / "README.md").read_text("utf-8"))
    assert [html.unescape(cell) for cell in re.findall("<tr>\n<td>(.*)</td>", page)][:8] == TEXTS
    assert "<script" not in page
    assert FACTS[0].prompt not in page
    assert FACTS[0].prompt in (made / "report.html").read_text("utf-8")


@given(st.text("ab1. -+)_*`[]()<>&#|$~\\!=巴", max_size=12).map(str.strip).filter(bool))
def test_any_text_survives_markdown(text):
    page = MARKDOWN.render(_markdown(text))
    assert page.count("<") == 2
    assert html.unescape(page) == f"<p>{text}</p>\n"


def test_figures_are_png_and_vector_pdf(made):
    assert plt.imread(made / "figures/图 1.png").shape[1] > 600
    content = (made / "figures/图 1.pdf").read_bytes()
    assert content.startswith(b"%PDF")
    assert b"/Subtype /Image" not in content


@pytest.mark.filterwarnings("error")
def test_a_users_own_figure_gets_chinese_too(tmp_path):
    for name in ("巴黎", "柏林"):
        ax = plt.subplots(figsize=(1, 1))[1]
        ax.bar([name], [1])
        Run(tmp_path).figure(name, ax)
    assert (tmp_path / "figures/巴黎.png").read_bytes() != (tmp_path / "figures/柏林.png").read_bytes()


@pytest.mark.parametrize("table", ["texts", TABLE], ids=["name", "table"])
def test_the_packages_figures_are_redrawn(tmp_path, monkeypatch, table):
    monkeypatch.setattr(plot, "__dir__", lambda: ["bars"])
    monkeypatch.setattr(plot, "bars", bars, raising=False)
    run = Run(tmp_path)
    run.save("texts", TABLE.tail(2))
    run.figure("bars", plot.bars, table, title="A quoted prompt")
    picture = tmp_path / "figures/bars.png"
    before = picture.read_bytes()
    picture.unlink()
    ffnmem.report(tmp_path)
    assert picture.read_bytes() == before
    assert "quoted" not in (tmp_path / "manifest.json").read_text()


def test_the_pages_are_rewritten_without_torch(made, folder):
    pages = ["README.md", "report.html"]
    for page in pages:
        (folder / page).unlink()
    code = "import sys, ffnmem; ffnmem.report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
    assert all((folder / page).read_bytes() == (made / page).read_bytes() for page in pages)


@pytest.mark.parametrize("file", ["tables/rows.parquet", "blocks/card.html", "manifest.json"])
def test_a_damaged_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-9])
    with pytest.raises(ValueError, match=file):
        ffnmem.report(folder)


def test_a_section_must_show_what_was_saved(folder):
    with pytest.raises(ValueError, match="'typo', which was not saved"):
        Run(folder).report(sections=[Section("Title", show="typo")])


# Loads the report in a frame, clicks a header twice, and prints what it sees.
VISITOR = """
  const table = page.querySelector('table');
  const column = (n) => [...table.tBodies[0].rows].map((row) => row.cells[n].textContent);
  const click = () => (table.querySelectorAll('button')[1].click(), column(1));
  return ({
    title: page.title, texts: column(0), up: click(), down: click(),
    picture: page.images[0].naturalWidth > 0, card: page.getElementById('card').textContent });
"""


@needs_chromium
def test_the_page_works_in_a_browser(made, tmp_path):
    seen = visit(made / "report.html", tmp_path, VISITOR)
    numbers = ["-1.5", "1e-07", "2", "3", "9", "10", "inf"]
    assert seen == {
        "title": TEXTS[0],
        "texts": TEXTS,
        "up": [*numbers, ""],
        "down": [*numbers[::-1], ""],
        "picture": True,
        "card": "card",
    }


def test_a_report_shows_no_figure_of_an_earlier_table(tmp_path):
    run, image = Run(tmp_path), tmp_path / "figures/top.png"
    neurons = pd.DataFrame({"layer": 0, "neuron": [1, 2], "score": [0.5, 0.1]})
    run.save("neurons", neurons)
    run.figure("top", plot.top_neurons, "neurons")
    earlier = image.read_bytes()
    run.save("neurons", neurons.assign(score=[0.1, 0.9]))
    run.report()
    assert image.read_bytes() != earlier

    run.save("texts", TABLE)
    run.figure("own", bars, "texts")
    run.save("texts", TABLE[:2])
    for report in (run.report, lambda: ffnmem.report(tmp_path)):
        with pytest.raises(ValueError, match="Draw 'own' again"):
            report()


def test_a_long_summary_is_linked_from_the_readme_and_not_printed(tmp_path):
    run = Run(tmp_path)
    for name, count in {"short": 15, "long": 16}.items():
        run.save(name, pd.DataFrame({"word": [f"{name}row"] * count}), summary=True)
    run.report("Title", [], [Section("Both", (), ["short", "long"])])
    readme = (tmp_path / "README.md").read_text("utf-8")
    assert (readme.count("shortrow"), readme.count("longrow")) == (15, 0)
    assert "[long.csv](summaries/long.csv) has 16 rows." in readme


@pytest.mark.parametrize(("count", "printed"), [(15, 2), (16, 0)])
def test_long_lists_of_tables_and_of_results_are_linked_from_the_readme(tmp_path, count, printed):
    run = Run(tmp_path)
    model = {"name": "some-model", "fingerprint": "f", "revision": None, "dtype": "float32", "device": "cpu"}
    for number in range(count):
        run.save(f"part{number}", pd.DataFrame({"n": [1]}), model=model, seed=number)
    run.report("Title", [])
    readme = (tmp_path / "README.md").read_text("utf-8")
    assert readme.count("part7") == printed
    assert readme.count("some-model") == (count if printed else 1)
    assert "part7" in (tmp_path / "report.html").read_text("utf-8")
