"""Run the manual's Python examples on the real models that they name: `python -m tests.examples [PAGE ...]`.

The test suite runs the same examples on tiny models. A block marked `py` in place of `python` is never run.
"""

import re
import sys
import tempfile
import traceback
from contextlib import chdir
from pathlib import Path

import matplotlib.pyplot as plt

import ffnmem

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")])


def run_examples(page):
    """A page's blocks run in order, and share their names. One that loads no model gets the README's."""
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    names = {"ffnmem": ffnmem, "fact": ffnmem.Fact("法国的首都是", "巴黎", subject="法国")}
    if any("model" in example for example in examples) and "load_model" not in examples[0]:
        names["model"] = ffnmem.load_model("google-bert/bert-base-chinese")
    for example in examples:
        exec(example, names)
        plt.close("all")


def main():
    failed = []
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        print(f"--- {page.name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                run_examples(page)
            except Exception:
                traceback.print_exc()
                failed.append(page.name)
    if failed:
        sys.exit(f"Examples failed in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
