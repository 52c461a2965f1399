"""How `score` grows from 1,000 to 10,000 facts, called directly and through `Run`.

python benchmarks/runs.py [--model NAME] [--sizes 1000 10000] [--work 10000]

Each size is repeated until about `--work` facts are done, and the median time counts.
Memory is the peak resident size during the call, beyond that at its start.
"""

import argparse
import tempfile
from functools import partial
from statistics import median

import pandas as pd
from _timing import measured
from _verbs import distinct_facts

import ffnmem
from ffnmem import Fact, Run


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
            extra = max(trial[name][2] for trial in trials)
            print(f"{size:,} facts, {name}: {seconds[name]:.2f} s, {extra / 1e6:.0f} MB", flush=True)
        table = trials[0]["Run"][0].memory_usage(deep=True).sum()
        print(f"Run adds {seconds['Run'] / seconds['direct'] - 1:+.1%}; the table is {table / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
