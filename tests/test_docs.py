"""The manual's examples run, and its links lead somewhere."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

import ffnmem
from tests.examples import PAGES, ROOT, run_examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_on_a_tiny_model(page, tiny, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    masked, causal = tiny("roberta"), tiny("gpt2")
    monkeypatch.setattr(ffnmem, "load_model", lambda name, **_: masked if "bert" in name else causal)
    run_examples(page)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("reports/README*.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = r'(?:\]\(|src=")(?!https:)([^)"#]*)#?([^)"]*)'
    for path, anchor in re.findall(links, page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_public_name_is_in_the_manual():
    manual = " ".join(page.read_text("utf-8") for page in PAGES)
    names = [*ffnmem.__all__, *ffnmem.plot.__all__]
    assert [name for name in names if not re.search(rf"[`.@]{name}\b", manual)] == []


@pytest.mark.tutorial
def test_the_tutorial_runs_on_the_real_model_without_noise(tmp_path):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    NotebookClient(notebook, timeout=None, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = " ".join(output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "The FFNs at 法国 carry" in shown
    assert "伦敦" in shown
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert (tmp_path / "france.pdf").stat().st_size > 5000
