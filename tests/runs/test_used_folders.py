"""A run in a used folder loses nothing of the user's, and reports nothing of another model's."""

import json

import pandas as pd
import pytest
from matplotlib.figure import Figure

import ffnmem
from ffnmem import Run, Section
from tests.runs.stand_ins import FACTS, StandIn, draw

FEW = FACTS[:2]


def analyse(run, name, weights=0):
    table = run.table(name, draw, StandIn(weights), FEW)
    run.save(f"{name}-mean", table[["value"]].mean(), summary=True)
    run.figure(f"{name}-figure", Figure((1, 1)))
    run.html(f"{name}-block", f"<p>{name}</p>")
    run.report(f"On {name}", f"A finding on {name}.", [Section(f"About {name}", show=name)])


def shown(folder):
    listed = json.loads((folder / "manifest.json").read_bytes())
    return {name for part in ("results", "figures", "blocks") for name in listed[part]}


def contents(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["README.md", "report.html", "tables/known.csv"])
def test_a_folder_with_someone_elses_results_is_refused(tmp_path, name):
    for path in (tmp_path / name, tmp_path / "chunks/part/0.zip"):
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text("mine")
    for _ in range(2):
        with pytest.raises(ValueError, match="no run made"):
            Run(tmp_path)


@pytest.mark.parametrize("change", [lambda old: old + b"My notes.", lambda old: old[:4]])
def test_a_changed_file_is_kept_and_then_made_again(tmp_path, change, caplog):
    analyse(Run(tmp_path), "a")
    ours = {tmp_path / name for name in json.loads((tmp_path / "manifest.json").read_bytes())["files"]}
    assert ours == {*tmp_path.glob("[!c]*/*"), tmp_path / "README.md", tmp_path / "report.html"}
    original = {path: path.read_bytes() for path in ours}
    for path, content in original.items():
        path.write_bytes(change(content))
    analyse(Run(tmp_path), "a")
    assert {path: path.read_bytes() for path in ours} == original
    assert set(map(change, original.values())) <= set(contents(tmp_path / "superseded"))
    assert len(caplog.messages) == len(ours)


def test_a_users_file_in_a_runs_folder_is_kept_and_the_runs_own_are_replaced(tmp_path):
    run = Run(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    for title in "ab":
        run.report(title)
        ffnmem.report(tmp_path)
    assert contents(tmp_path / "superseded") == [b"mine"]


@pytest.mark.parametrize("name", ["old", "new"])
def test_another_model_starts_a_new_report(tmp_path, name):
    analyse(Run(tmp_path), "old")
    run = Run(tmp_path)
    run.save("facts", pd.Series([1]))
    run.table(name, draw, StandIn(1), FEW)
    page = run.report().read_text("utf-8")
    assert shown(tmp_path) == {"facts", name}
    assert not [text for text in ("On old", "finding on", "About old") if text in page]
    assert (tmp_path / "figures/old-figure.png").exists()


def test_one_script_may_use_several_models_and_resume(tmp_path, caplog):
    for models in ([0, 1], [1, 0], [0]):
        run = Run(tmp_path)
        for weights in models:
            analyse(run, f"m{weights}", weights)
            run.table(f"more{len(models)}{models[0]}{weights}", draw, StandIn(weights), FEW)
        assert {"m0", "m0-figure", "m1", "m1-figure"} <= shown(tmp_path)
    assert not caplog.messages


def test_starting_afresh_removes_only_the_runs_own_unlisted_files(tmp_path):
    run = Run(tmp_path)
    for name in "ab":
        analyse(run, name)
    run.forget("a-block")
    (tmp_path / "figures/mine.png").write_text("mine")
    (tmp_path / "tables/a.csv").write_text("edited")
    run.start_afresh()
    analyse(run, "b")
    assert shown(tmp_path) == {"b", "b-mean", "b-figure", "b-block"}
    assert [path.parent.name for path in tmp_path.glob("[!c]*/a*")] == ["superseded"]
    assert {b"mine", b"edited"} <= set(contents(tmp_path))
