"""`locate` and the whole `probe` of 法国的首都是, beside knowledge-neurons on the same six wordings."""

import tempfile
from dataclasses import replace
from functools import partial

from _peers import Peers
from _timing import compare, timed

import ffnmem
from ffnmem.model.prompts import encode

NAME = "google-bert/bert-base-chinese"


def main() -> None:
    model = ffnmem.load_model(NAME, device="cpu")
    fact = next(fact for fact in ffnmem.load_facts("bundled") if fact.id == "capital/France/zh")
    # knowledge-neurons takes one mask, so it gets the answer's first token, which is less work.
    prompts, peers = encode(model, replace(fact, answer=fact.answer[0])), Peers(model)
    layers = range(model.n_layers)
    _, best = min(
        (timed(partial(peers.knowledge_neurons, prompts[0], 6, size))[1], size) for size in (5, 10, 20)
    )
    _, first = timed(lambda: [peers.knowledge_neurons(prompts[0], layer, best) for layer in layers])
    theirs = first * sum(map(len, prompts)) / len(prompts[0])
    peer = "knowledge-neurons (one wording timed, and scaled by tokens)"
    compare("locate", timed(lambda: ffnmem.locate(model, fact))[1], peer, theirs)
    compare("verify", timed(lambda: ffnmem.verify(model, fact))[1], peer, theirs)
    with tempfile.TemporaryDirectory() as folder:
        compare(
            "probe, with its report", timed(lambda: ffnmem.probe(model, fact).save(folder))[1], peer, theirs
        )


if __name__ == "__main__":
    main()
