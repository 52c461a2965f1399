"""The `study` and `probe` commands, beside those of an earlier commit on the same facts.

python benchmarks/against_commit.py [COMMIT] [MODEL FOR THE STUDY]
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
from _timing import compare, timed

import ffnmem

ROOT = Path(__file__).resolve().parents[1]


def seconds(source: Path, *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-c",
            "from ffnmem.cli import main; main()",
            *map(str, arguments),
            "--out",
            "out",
        ]
        settings = os.environ | {"PYTHONPATH": str(source)}
        return timed(
            partial(subprocess.run, command, cwd=folder, env=settings, check=True, capture_output=True)
        )[1]


def write_known(name: str, path: Path) -> int:
    """Eight facts that the model answers correctly, so that both commits test all of them."""
    asked = ffnmem.sample(ffnmem.load_facts("bundled", language="en"), 60, seed=0)
    ids = set(
        ffnmem.knows(ffnmem.load_model(name), asked).query("known and correct and not copyable")["fact"]
    )
    facts = [fact for fact in asked if fact.id in ids][:8]
    shared = ("id", "answer", "subject", "relation")
    rows = [
        {"prompt": text, **{key: getattr(f, key) for key in shared}}
        for f in facts
        for text in (f.prompt, *f.paraphrases)
    ]
    pd.DataFrame(rows).to_csv(path, index=False)
    return len(facts)


def main(commit: str = "898cfde", name: str = "FacebookAI/roberta-base") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(
            ["git", "archive", commit, "ffnmem"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        count = write_known(name, table := Path(scratch, "facts.csv"))
        for label, arguments in {
            f"study of {count} facts": ("study", table, "--model", name),
            "probe": ("probe", "法国的首都是"),
        }.items():
            compare(label, seconds(ROOT, *arguments), commit, seconds(Path(scratch), *arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
