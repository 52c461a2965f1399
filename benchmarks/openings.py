"""What a shared opening of 50 tokens costs, beside the same prompts without it.

python benchmarks/openings.py [CAUSAL MODEL]
"""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from _timing import timed

import ffnmem
from ffnmem import Fact

# It names other capitals, as a few-shot prompt does, so that a small model still knows the facts after it.
OPENING = (
    "These notes come from a school atlas, and each line states one plain fact about the world. "
    "The capital of Nepal is Kathmandu. Lake Baikal lies in Siberia. Most people in Haiti speak Creole. "
    "Read on for more. "
)


def opened(fact: Fact) -> Fact:
    return replace(
        fact, prompt=OPENING + fact.prompt, paraphrases=[OPENING + p for p in fact.paraphrases], id=fact.id
    )


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model, bundled = ffnmem.load_model(name, device="cpu"), ffnmem.load_facts("bundled", language="en")
    forty = [replace(fact, paraphrases=()) for fact in ffnmem.sample(bundled, 40, seed=0)]
    capitals = [fact for fact in bundled if fact.id in ("capital/France/en", "capital/Egypt/en")]
    print(f"The opening has {len(model.vocabulary.split(OPENING.strip())[0])} tokens.")

    def verify(own: Callable[[list[Fact]], list[Fact]]) -> None:
        verdict = ffnmem.verify(model, own(capitals), controls=own(bundled), baselines=False)
        if verdict.transplants["fact"].nunique() < len(capitals):
            raise SystemExit("The model doesn't know both facts, so the verdicts do unlike work.")

    calls = {
        "score, 40 prompts": (lambda own: ffnmem.score(model, own(forty)), 5),
        "attribute, 10 prompts": (lambda own: ffnmem.attribute(model, own(forty[:10])), 1),
        "attribute, gradient, 40 prompts": (
            lambda own: ffnmem.attribute(model, own(forty), method="gradient"),
            3,
        ),
        "verify, 2 facts": (verify, 1),
    }
    for label, (call, repeats) in calls.items():
        bare, long = (
            timed(partial(call, own), repeats)[1] for own in (list, lambda some: [*map(opened, some)])
        )
        print(f"| `{label}` | {bare:.2f} s | {long:.2f} s | {long / bare:.2f}× |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
