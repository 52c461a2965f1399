"""Every verb on one short prompt, one long prompt and many facts, on a model that nothing was tuned on.

Where a plain loop of `transformers` passes does the same work, it is timed too.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from _timing import timed

import ffnmem
from ffnmem import Fact, Model
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.model.prompts import Prompt, encode

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.oracle import Oracle, scaled

PAIRS = [(layer, neuron) for layer in range(4, 12, 2) for neuron in range(5)]
SOURCE = Fact("The capital of Peru is", "Lima", subject="Peru")
Verb = Callable[[list[Fact]], Any]


def light_verbs(model: Model, plain: Oracle) -> dict[str, tuple[Verb, Callable[[Prompt], Any] | None]]:
    def changed(prompt: Prompt) -> None:
        plain.of(prompt)
        plain.of(prompt, scaled(PAIRS, prompt.positions("all")))

    def lens(prompt: Prompt) -> None:
        states = []
        plain.of(prompt, [("residual", n, lambda x: states.append(x) or x) for n in range(model.n_layers)])
        for state in states * 2:
            plain.model.get_output_embeddings()(state[0, list(prompt.answer)]).log_softmax(-1)

    return {
        "score": (partial(ffnmem.score, model), plain.of),
        "knows": (partial(ffnmem.knows, model), plain.of),
        "activations": (partial(ffnmem.activations, model), plain.of),
        "ablate": (partial(ffnmem.ablate, model, neurons=PAIRS), changed),
        "amplify": (partial(ffnmem.amplify, model, neurons=PAIRS), changed),
        "patch": (
            partial(ffnmem.patch, model, source=SOURCE, neurons=PAIRS),
            lambda p: [changed(p), changed(p)],
        ),
        "attribute, gradient": (partial(ffnmem.attribute, model, method="gradient"), plain.read),
        "attribute, relp": (partial(ffnmem.attribute, model, method="relp"), plain.read),
        "logit_lens": (partial(ffnmem.logit_lens, model), lens),
        "knock_out": (partial(ffnmem.knock_out, model), None),
        "graft": (partial(ffnmem.graft, model, donor=model), changed),
    }


def heavy_verbs(model: Model) -> dict[str, Verb]:
    return {
        "attribute": partial(ffnmem.attribute, model),
        "attribute, integrated_gradients": partial(ffnmem.attribute, model, method="integrated_gradients"),
        "against_chance, 20 neurons": partial(ffnmem.against_chance, model, neurons=PAIRS, sizes=[20]),
        "trace, by role, 1 sample": partial(ffnmem.trace, model, by_role=True, samples=1),
        "trace_neurons, 1 sample": partial(ffnmem.trace_neurons, model, samples=1),
        "locate": partial(ffnmem.locate, model),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    name = parser.parse_args().model
    model, plain = ffnmem.load_model(name, device="cpu"), Oracle(name)
    many = [replace(fact, paraphrases=()) for fact in ffnmem.load_facts("bundled", language="en", limit=64)]
    lead = " ".join(" ".join(bundled_corpus("en")).split()[:80])
    inputs = [many[:1], [replace(many[0], prompt=f"{lead}. {many[0].prompt}")], many]
    ffnmem.attribute(model, many[0])
    print(f"| Verb | 1 fact | 1 fact of {len(encode(model, inputs[1])[0])} tokens | 64 facts |")
    for title, (verb, loop) in light_verbs(model, plain).items():
        cells = []
        for facts in inputs:
            ours, prompts = timed(partial(verb, facts), repeats=2)[1], encode(model, facts)
            cells.append(f"{ours:.2f} s")
            if loop:
                sample = prompts[::16]
                theirs = sum(timed(partial(loop, prompt), repeats=2)[1] for prompt in sample)
                cells[-1] += f" ({theirs * len(prompts) / len(sample) / ours:.1f}×)"
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
    print("\n| Verb | 1 fact | 1 long fact | 8 facts |")
    for title, verb in heavy_verbs(model).items():
        cells = [f"{timed(partial(verb, facts[:8]))[1]:.2f} s" for facts in inputs]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
