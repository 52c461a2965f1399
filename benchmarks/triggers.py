"""Scanning every neuron of gpt2, against a bare forward pass without the head; and the scan's peak memory.

python benchmarks/triggers.py speed  [--corpus FILE] [--tokens N]
python benchmarks/triggers.py memory [--corpus FILE] [--tokens N]
"""

import argparse
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from _timing import timed
from transformers import AutoModel

import ffnmem

MODEL = "openai-community/gpt2"
# On a CPU the bare pass is about as quick with anything from 256 to 2,048.
BATCH_TOKENS = 1024
MOST_PADDING = 32


def texts_of(model: ffnmem.Model, corpus: str | None, tokens: int) -> Iterator[str]:
    """Texts that fit the context, up to about so many tokens. The bundled corpus repeats."""
    for text in ffnmem.read_corpus(corpus) if corpus else cycle(ffnmem.read_corpus(None)):
        if (size := len(model.vocabulary.split(text)[0])) <= model.vocabulary.context:
            yield text
            if (tokens := tokens - size) <= 0:
                return


def well_batched(model: ffnmem.Model, texts: list[str]) -> list[torch.Tensor]:
    """Texts of like length together. A causal model needs no mask for padding on the right."""
    groups: list[list[list[int]]] = []
    for ids in sorted((model.vocabulary.split(text)[0] for text in texts), key=len, reverse=True):
        group = [*groups[-1], ids] if groups else []
        padded = len(group) * len(group[0]) if group else np.inf
        if padded <= BATCH_TOKENS and padded - sum(map(len, group)) <= MOST_PADDING:
            groups[-1] = group
        else:
            groups.append([ids])
    rows = ([ids + [0] * (len(group[0]) - len(ids)) for ids in group] for group in groups)
    return [torch.tensor(batch, device=model.device) for batch in rows]


@torch.no_grad()
def forward(base: Any, batches: list[torch.Tensor]) -> None:
    for ids in batches:
        base(input_ids=ids, use_cache=False)


def check_agreement(model: ffnmem.Model, plain: Any, texts: list[str]) -> None:
    """Every neuron's ten triggers, against plain hooks on one text at a time and a full sort."""
    seen: list[list[torch.Tensor]] = [[] for _ in plain.h]
    with ExitStack() as stack:
        for block, own in zip(plain.h, seen, strict=True):
            hook = block.mlp.c_proj.register_forward_pre_hook(lambda _, x, own=own: own.append(x[0][0, 1:]))
            stack.enter_context(hook)
        forward(plain, [well_batched(model, [text])[0] for text in texts])
    expected = torch.cat([torch.cat(own).T.topk(10).values for own in seen]).flatten().cpu().numpy()
    error = np.abs(ffnmem.find_triggers(model, None, texts)["activation"] - expected).max()
    assert error < 1e-3, error
    print(f"{len(expected):,} triggers equal brute force to {error:.1g}", flush=True)


def speed(corpus: str | None, tokens: int, repeats: int) -> None:
    model = ffnmem.load_model(MODEL)
    plain = AutoModel.from_pretrained(MODEL).to(model.device)
    check_agreement(model, plain, list(texts_of(model, corpus, 400)))
    texts = list(texts_of(model, corpus, tokens))
    batches, count = well_batched(model, texts), sum(len(model.vocabulary.split(text)[0]) for text in texts)

    def bare() -> None:
        with model.network.running():
            forward(model.network.hf.base_model, batches)

    works = {
        "find_triggers, all neurons": lambda: ffnmem.find_triggers(model, None, texts),
        "bare pass, same kernels": bare,
        "bare pass, plain transformers": lambda: forward(plain, batches),
    }
    seconds = {name: timed(work, repeats)[1] for name, work in works.items()}
    ours = seconds.pop("find_triggers, all neurons")
    print(f"{count:,} tokens, {torch.get_num_threads()} threads. The scan: {count / ours:,.0f} tokens/s")
    for name, taken in seconds.items():
        print(f"{name}: {count / taken:,.0f} tokens/s; the scan runs at {taken / ours:.0%} of that")


def peak_megabytes(corpus: str | None, tokens: int) -> float:
    model = ffnmem.load_model(MODEL)
    ffnmem.find_triggers(model, None, texts_of(model, corpus, tokens))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def memory(corpus: str | None, tokens: int) -> None:
    for size in (tokens, 10 * tokens):
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh:
            print(f"{size:,} tokens: peak {fresh.submit(peak_megabytes, corpus, size).result():,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"], nargs="?")
    parser.add_argument("--corpus")
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    if options.what != "memory":
        speed(options.corpus, options.tokens, options.repeats)
    if options.what != "speed":
        memory(options.corpus, options.tokens)


if __name__ == "__main__":
    main()
