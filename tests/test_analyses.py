"""Every study runs in quick mode on public names, and every committed report is fit to commit."""

import ast
import importlib
import json
import pkgutil
import re
import subprocess
import sys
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


def test_a_rerun_reuses_chunks_and_drops_what_the_script_no_longer_makes(common, tiny, tmp_path, capsys):
    def counted(model, facts):
        print("scored", len(facts))  # A list of calls would be part of the chunks' key.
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
    assert capsys.readouterr().out == "scored 3\n"
    assert [path.name for path in tmp_path.glob("summaries/*.csv")] == ["new.csv"]
    check_links(tmp_path)
    common.conduct(study_with("new"), tmp_path, tiny=tiny, fresh=True)
    assert capsys.readouterr().out == "scored 3\n"


def banned(lines, path):
    """The lines that the lint refuses in a file at that path."""
    command = [sys.executable, "-m", "ruff", "check", "--output-format=json", f"--stdin-filename={path}"]
    done = subprocess.run(command, input="\n".join(lines), cwd=ROOT, text=True, capture_output=True)
    return [lines[one["location"]["row"] - 1] for one in json.loads(done.stdout) if one["code"] == "TID251"]


def test_the_lint_refuses_every_internal_module_in_a_study_and_no_public_name():
    modules = [
        m.name for p in (ffnmem, ffnmem.plot) for m in pkgutil.iter_modules(p.__path__, f"{p.__name__}.")
    ]
    internal = [f"import {name}" for name in modules if name not in ("ffnmem.plot", "ffnmem.splitting")]
    internal += ["from ffnmem.engine.batches import run", "from ffnmem.splitting import concatenate"]
    public = [f"from {p.__name__} import {name}" for p in (ffnmem, ffnmem.plot) for name in p.__all__]
    public += ["from ffnmem.splitting import seed_for"]
    assert banned(internal + public, "analyses/_anatomy/new.py") == internal
    assert banned(internal, "tests/new.py") == []


def test_studies_use_no_internal_attribute_of_a_model(tiny):
    documented = re.findall(r"[`.](\w+)", (ROOT / "docs/extending.md").read_text("utf-8").split("\n## ")[0])
    internal = {name for name in dir(tiny("gpt2")) if not name.startswith("__")} - {*documented, "name"}
    assert {"network", "vocabulary"} <= internal
    for script in (ROOT / "analyses").rglob("*.py"):
        nodes = ast.walk(ast.parse(script.read_bytes()))
        assert not internal & {node.attr for node in nodes if isinstance(node, ast.Attribute)}, script.name


def test_missing_outside_data_is_named(common, tmp_path):
    with pytest.raises(ValueError, match=r"FFNMEM_DATA.*pararel"):
        common.Study(ffnmem.Run(tmp_path)).facts("pararel")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_committed_reports_are_small_and_hold_only_aggregates():
    command = ["git", "ls-files", "-z", "reports"]
    files = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")[:-1]
    files = [file for file in files if file not in ("reports/README.md", "reports/README.zh.md")]
    assert all(COMMITTED.fullmatch(file.split("/", 2)[2]) for file in files)
    assert sum((ROOT / file).stat().st_size for file in files) < 15e6
    for file in files:
        if file.endswith("README.md"):
            check_links((ROOT / file).parent)
