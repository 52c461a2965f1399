"""The commands, loading, reading and drawing, each beside the least that plain libraries need for a start."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from _timing import compare, timed
from _verbs import distinct_facts
from transformers import AutoModelForMaskedLM, AutoTokenizer

import ffnmem

NAME = "google-bert/bert-base-chinese"
ROWS = 20_000
ONE_PASS = f"from transformers import pipeline; pipeline('fill-mask', '{NAME}')('法国的首都是[MASK]。')"


def seconds(*command: object, repeats: int = 1) -> float:
    return timed(partial(subprocess.run, list(map(str, command)), check=True, capture_output=True), repeats)[
        1
    ]


def commands(folder: Path) -> None:
    python, program = partial(seconds, sys.executable, "-c"), Path(sys.executable).with_name("ffnmem")
    empty, one_pass = python("pass", repeats=5), python(ONE_PASS, repeats=2)
    compare("import ffnmem", python("import ffnmem", repeats=5), "starting Python", empty)
    compare("ffnmem --help", seconds(program, "--help", repeats=5), "starting Python", empty)
    plain = "a script with one plain pass"
    compare(
        "ffnmem probe", seconds(program, "probe", "法国的首都是", "--out", folder / "one"), plain, one_pass
    )
    study = (
        program,
        "study",
        "bundled",
        "--language",
        "zh",
        "--limit",
        10,
        "--model",
        NAME,
        "--out",
        folder / "ten",
    )
    compare("ffnmem study, 10 facts", seconds(*study), plain, one_pass)
    compare("The same again, from its chunks", seconds(*study), plain, one_pass)
    drawing = python("import pandas, matplotlib.pyplot", repeats=2)
    compare(
        "ffnmem report", seconds(program, "report", folder / "one"), "importing pandas and pyplot", drawing
    )


def loading() -> None:
    def plain() -> object:
        return AutoTokenizer.from_pretrained(NAME), AutoModelForMaskedLM.from_pretrained(NAME)

    compare(
        "load_model", timed(partial(ffnmem.load_model, NAME), 2)[1], "from_pretrained", timed(plain, 2)[1]
    )


def reading(folder: Path) -> None:
    facts = distinct_facts(ROWS)
    table = pd.DataFrame(
        {name: [getattr(f, name) for f in facts] for name in ("prompt", "answer", "subject")}
    )
    table.to_csv(folder / "facts.csv", index=False)
    table.to_excel(folder / "facts.xlsx", index=False)
    for path, read in ((folder / "facts.csv", pd.read_csv), (folder / "facts.xlsx", pd.read_excel)):
        ours, theirs = (timed(partial(reader, path))[1] for reader in (ffnmem.load_facts, read))
        compare(f"load_facts, {ROWS:,} rows of {path.suffix}", ours, read.__name__, theirs)


def drawing(folder: Path) -> None:
    """Each figure of the probe, saved as a PNG."""
    bare = timed(lambda: plt.subplots()[0].savefig(folder / "bare.png"), 2)[1]
    for name, table in {"verdict": "summary", "ablation_curve": "ablation", "trace_map": "trace"}.items():
        draw = partial(getattr(ffnmem.plot, name), pd.read_parquet(folder / f"one/tables/{table}.parquet"))
        ours = timed(lambda draw=draw: draw().get_figure(root=True).savefig(folder / "drawn.png"), 2)[1]
        compare(f"plot.{name}", ours, "empty axes", bare)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        commands(Path(folder))
        loading()
        reading(Path(folder))
        drawing(Path(folder))


if __name__ == "__main__":
    main()
