"""What the studies share. A study is one short script:

    def main(study: Study) -> None:
        model = study.model("google-bert/bert-base-cased")
        facts = study.facts("pararel", limit=study.pick(500, quick=6))
        scores = study.run.table("scores", ffnmem.score, model, facts)
        study.run.save("accuracy", scores[["correct"]].mean(), summary=True)
        study.run.report("Title", ["A finding."], [Section("Heading", "Text.", show=["accuracy"])])

    if __name__ == "__main__":
        launch(main)

`python analyses/NAME.py` writes `reports/NAME/`, reusing earlier runs' chunks. `--fresh` discards those.
`--quick --out DIR` uses the bundled facts and tiny random models, which know no fact: a study must still
reach its report then.

Git takes only the README, the manifest, the PNGs and the tables saved with `summary=True`. No row or sentence
of outside data may go into those.
"""

import argparse
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import ffnmem

ROOT = Path(__file__).resolve().parents[1]
QUICK_FACTS = 24
QUICK_TEXTS = 6
# The tiny architecture that stands in for a model, by a word in its name.
STAND_INS = {"gpt2": "gpt2", "pythia": "gpt_neox", "SmolLM": "llama", "bert": "bert"}

Value = TypeVar("Value")


@dataclass(frozen=True)
class Study:
    """A study's run, and its inputs. `tiny(architecture)` gives the models of quick mode."""

    run: ffnmem.Run
    tiny: Callable[[str], ffnmem.Model] | None = None

    @property
    def quick(self) -> bool:
        return self.tiny is not None

    def fingerprint(self) -> bool:
        """All that matters of the study to the chunks of a verb that refers to it."""
        return self.quick

    def pick(self, full: Value, *, quick: Value) -> Value:
        return quick if self.quick else full

    def model(self, name: str, **options: Any) -> ffnmem.Model:
        if self.tiny:
            return self.tiny(next(kind for word, kind in STAND_INS.items() if word in name))
        return ffnmem.load_model(name, **options)

    def data(self, name: str) -> Path:
        """A file or folder of outside data. Quick mode has none."""
        path = Path(os.environ.get("FFNMEM_DATA", ""), name).expanduser()
        if self.quick:
            raise ValueError(f"Quick mode must do without {name}.")
        if "FFNMEM_DATA" not in os.environ or not path.exists():
            raise ValueError(f"Set FFNMEM_DATA to a folder that holds {name}. docs/facts.md has its source.")
        return path

    def facts(
        self, source: str = "bundled", *, language: str | None = None, **options: Any
    ) -> list[ffnmem.Fact]:
        """`load_facts` of "bundled" or of outside data. Quick mode has a few bundled facts."""
        if self.quick:
            limit = min(options.get("limit") or QUICK_FACTS, QUICK_FACTS)
            options = (options if source == "bundled" else {}) | {"limit": limit}
            return ffnmem.load_facts("bundled", language=(language or "en")[:2], **options)
        return ffnmem.load_facts(
            source if source == "bundled" else self.data(source), language=language, **options
        )

    def corpus(self, source: str, *, language: str = "en", limit: int | None = None) -> list[str]:
        """The first texts of an outside corpus. Quick mode has a few bundled ones in the language."""
        if self.quick:
            bundled = ffnmem.read_corpus(None)
            return [text for text in bundled if ("。" in text) == (language == "zh")][:QUICK_TEXTS]
        return list(islice(ffnmem.read_corpus(self.data(source)), limit))


def digest(*parts: object) -> str:
    """A file name for a saved result, from the `repr` of all that decides it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def conduct(
    main: Callable[[Study], None],
    folder: Path,
    *,
    tiny: Callable[[str], ffnmem.Model] | None = None,
    workers: int | None = None,
    fresh: bool = False,
) -> None:
    with ffnmem.Run(folder, workers=workers) as run:
        if fresh:
            shutil.rmtree(folder / "chunks", ignore_errors=True)
        # The report should show what the script makes now, and nothing from an earlier version of it.
        run.start_afresh()
        main(Study(run, tiny))


def launch(main: Callable[[Study], None]) -> None:
    """Run a study from the command line."""
    name = Path(sys.argv[0]).stem
    parser = argparse.ArgumentParser(description=sys.modules[main.__module__].__doc__)
    parser.add_argument("--quick", action="store_true", help="use the bundled facts and tiny random models")
    parser.add_argument("--out", type=Path, help=f"default: reports/{name}, or out/{name} with --quick")
    parser.add_argument("--fresh", action="store_true", help="discard the saved chunks first")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    folder = options.out or ROOT / ("out" if options.quick else "reports") / name
    with tempfile.TemporaryDirectory() as scratch:
        tiny = _tiny_models(Path(scratch)) if options.quick else None
        conduct(main, folder, tiny=tiny, workers=options.workers, fresh=options.fresh)
    print(folder / "report.html")


def _tiny_models(scratch: Path) -> Callable[[str], ffnmem.Model]:
    sys.path.append(str(ROOT))
    from tests import tiny

    return cache(lambda architecture: ffnmem.load_model(tiny.save(architecture, scratch / architecture)))
