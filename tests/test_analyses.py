"""Every study runs in quick mode, and every committed report is fit to commit."""

import importlib
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest

import ffnmem

ROOT = Path(__file__).parents[1]
STUDIES = sorted((ROOT / "analyses").glob("[a-z]*.py"))
COMMITTED = re.compile(r"README\.md|manifest\.json|figures/[^/]+\.png|summaries/[^/]+\.csv")


@pytest.fixture
def common(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "analyses")
    monkeypatch.delenv("FFNMEM_DATA", raising=False)
    import _common

    return _common


def check_links(folder):
    for link in re.findall(r"(?<!\\)\]\(([^)]+)\)", (folder / "README.md").read_text("utf-8")):
        assert COMMITTED.fullmatch(link), link
        assert (folder / unquote(link)).is_file(), link


@pytest.mark.parametrize("script", STUDIES, ids=lambda script: script.stem)
def test_quick_mode_writes_a_report(script, common, tiny, tmp_path):
    common.conduct(importlib.import_module(script.stem).main, tmp_path, tiny=tiny)
    listed = json.loads((tmp_path / "manifest.json").read_bytes())
    assert listed["report"]["findings"]
    assert listed["figures"]
    check_links(tmp_path)


def test_a_rerun_reuses_chunks_and_drops_what_the_script_no_longer_makes(common, tiny, tmp_path):
    calls = []

    def counted(model, facts):
        calls.append(len(facts))
        return ffnmem.score(model, facts)

    def study_with(name):
        def main(study):
            facts = study.facts("pararel", limit=3)
            scores = study.run.table("scores", counted, study.model("google-bert/bert-base-cased"), facts)
            study.run.save(name, pd.DataFrame({"prob": [scores["prob"].mean()]}), summary=True)
            study.run.report()

        return main

    common.conduct(study_with("old"), tmp_path, tiny=tiny)
    common.conduct(study_with("new"), tmp_path, tiny=tiny)
    assert sum(calls) == 3
    assert [path.name for path in tmp_path.glob("summaries/*.csv")] == ["new.csv"]
    check_links(tmp_path)
    common.conduct(study_with("new"), tmp_path, tiny=tiny, fresh=True)
    assert sum(calls) == 6


def test_missing_outside_data_is_named(common, tmp_path):
    with pytest.raises(ValueError, match=r"FFNMEM_DATA.*pararel"):
        common.Study(ffnmem.Run(tmp_path)).facts("pararel")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_committed_reports_are_small_and_hold_only_aggregates():
    command = ["git", "ls-files", "-z", "reports"]
    files = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")[:-1]
    assert all(COMMITTED.fullmatch(file.split("/", 2)[2]) for file in files)
    assert sum((ROOT / file).stat().st_size for file in files) < 15e6
    for file in files:
        if file.endswith("README.md"):
            check_links((ROOT / file).parent)
