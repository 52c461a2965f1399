"""Every verb at a usual size and at ten times that: how its time and its memory grow."""

import argparse
import logging
from functools import partial

from _timing import measured
from _verbs import distinct_facts, verbs

import ffnmem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--only", nargs="+", metavar="VERB")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model = ffnmem.load_model(options.model, device="cpu")
    print("| Verb | Facts | Seconds | Growth | MB |")
    for name, verb in verbs(model).items():
        if options.only and name.partition(",")[0] not in options.only:
            continue
        usual = verb.many // 2
        verb.call(distinct_facts(1))
        (_, quick, small), (_, slow, large) = (
            measured(partial(verb.call, distinct_facts(count))) for count in (usual, 10 * usual)
        )
        sizes = f"{usual} → {10 * usual} | {quick:.2f} → {slow:.2f} | {slow / quick:.1f}×"
        print(f"| `{name}` | {sizes} | {small / 1e6:.0f} → {large / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
