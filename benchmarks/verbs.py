"""Every verb on one short prompt, one long prompt and many facts, beside a plain loop of `transformers`."""

import argparse
import logging
from dataclasses import replace
from functools import partial

import torch
from _loop import Loop
from _timing import timed
from _verbs import distinct_facts, some_neurons, verbs

import ffnmem
from ffnmem import Fact
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.model.prompts import encode


def without_passes(name: str, model: ffnmem.Model, plain: torch.nn.Module, facts: list[Fact]) -> float:
    """The seconds that the loop spends on the head alone, in the verbs that read states through it."""
    head = plain.get_output_embeddings()

    def reading(rows: int) -> float:
        states = torch.randn(rows, model.d_model)
        return timed(lambda: head(states).log_softmax(-1).topk(10), repeats=2)[1]

    if name == "project_values":
        return reading(len(some_neurons(model, 20 * len(facts))))
    rows = {"logit_lens": 2 * model.n_layers, "attribute, logprob_increase": 200}.get(name)
    return len(facts) * reading(rows) if rows else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--only", nargs="+", metavar="VERB")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model = ffnmem.load_model(options.model, device="cpu")
    loop, (short,) = Loop(model), distinct_facts(1)
    lead = " ".join(" ".join(bundled_corpus("en")).split()[:80])
    long = replace(short, prompt=f"{lead}. {short.prompt}")
    print(f"| Verb | 1 fact | 1 fact of {len(encode(model, long)[0])} tokens | Many facts | How many |")
    for name, verb in verbs(model).items():
        if options.only and name.partition(",")[0] not in options.only:
            continue
        cells = []
        for facts in ([short], [long], distinct_facts(verb.many)):
            work = partial(verb.call, facts)
            theirs = loop.seconds(work) + without_passes(name, model, loop.plain, facts)
            ours = timed(work)[1]
            ours = ours if ours > 0.5 else timed(work, repeats=3)[1]
            cells.append(f"{ours:.2f} s ({theirs / ours:.1f}×)")
        print(f"| `{name}` | {' | '.join(cells)} | {verb.many} |", flush=True)


if __name__ == "__main__":
    main()
