"""`format_1/` is a run that version 0.1 wrote, less what a report redraws. Never write it anew."""

import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import ffnmem


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")


def test_a_stored_run_of_format_1_still_opens(folder):
    page = ffnmem.report(folder).read_text(encoding="utf-8")
    readme = (folder / "README.md").read_text(encoding="utf-8")
    for text in ("A stored run", "A stored finding.", "Two of them.", "法国的首都是", "0.125", "seed=3"):
        assert text in page
        assert text in readme
    assert "<p>A stored block.</p>" in page
    assert "第1个 → answer 1" in page
    assert plt.imread(folder / "figures/top.png").std() > 0


@pytest.mark.parametrize(
    "damage", [{"results": {"rows": [3]}}, {"report": {"sections": [3]}}, {"report": {"sections": 3}}]
)
def test_a_manifest_with_a_broken_entry_is_refused_before_any_work(folder, damage):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | damage))
    with pytest.raises(ValueError, match=r"manifest\.json is damaged"):
        ffnmem.Run(folder)


def test_a_stored_run_takes_more_results_and_can_start_afresh(folder):
    ffnmem.report(folder)
    run = ffnmem.Run(folder)
    run.html("more", "<p>More.</p>")
    assert "A stored block." in run.report().read_text(encoding="utf-8")
    run.start_afresh()
    run.report()
    assert not [
        path for name in ("tables", "summaries", "figures", "blocks") for path in folder.glob(f"{name}/*")
    ]
