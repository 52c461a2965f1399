"""How `score` grows from 1,000 to 10,000 facts, called directly and through `Run`.

python benchmarks/scaling.py [--model NAME] [--sizes 1000 10000] [--work 10000]

Each size is repeated until about `--work` facts are done, and the median time counts.
Memory is the peak resident size during the call, beyond that of the loaded model.
"""

import argparse
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any

import pandas as pd
import psutil
from _timing import timed

import ffnmem
from ffnmem import Fact, Run


def distinct_facts(count: int) -> list[Fact]:
    """The bundled English facts, made distinct by a number after the subject."""
    bundled = ffnmem.load_facts("bundled", language="en")
    return [
        Fact(fact.prompt, fact.answer, subject=f"{fact.subject} {index // len(bundled)}")
        for index, fact in enumerate(islice(cycle(bundled), count))
    ]


def measured(work: Callable[[], Any]) -> tuple[Any, float, int]:
    """The work's result, its seconds, and the peak resident bytes meanwhile."""
    process, done, sizes = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.05):
            sizes[0] = max(sizes[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    result, seconds = timed(work)
    done.set()
    return result, seconds, sizes[0]


def through_run(model: ffnmem.Model, facts: list[Fact]) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as folder:
        return Run(folder).table("scores", ffnmem.score, model, facts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--work", type=int, default=10000)
    options = parser.parse_args()
    model = ffnmem.load_model(options.model)
    through_run(model, distinct_facts(50))
    loaded = psutil.Process().memory_info().rss
    for size in options.sizes:
        facts = distinct_facts(size)
        ways = {"Run": partial(through_run, model, facts), "direct": partial(ffnmem.score, model, facts)}
        trials = [
            {name: measured(work) for name, work in ways.items()} for _ in range(max(options.work // size, 1))
        ]
        pd.testing.assert_frame_equal(
            trials[0]["Run"][0][["prompt", "logprob"]],
            trials[0]["direct"][0][["prompt", "logprob"]],
            atol=1e-3,
        )
        seconds = {name: median(trial[name][1] for trial in trials) for name in ways}
        for name in ways:
            extra = max(trial[name][2] for trial in trials) - loaded
            print(f"{size:,} facts, {name}: {seconds[name]:.2f} s, {extra / 1e6:.0f} MB", flush=True)
        table = trials[0]["Run"][0].memory_usage(deep=True).sum()
        print(f"Run adds {seconds['Run'] / seconds['direct'] - 1:+.1%}; the table is {table / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
