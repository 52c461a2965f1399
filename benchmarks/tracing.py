"""Causal tracing on gpt2, against a loop of one plain forward pass per cell.

The loop has its noise samples in one batch, as in the code of Meng et al., and reads the clean states once.
"""

import argparse
from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd
import torch
from _timing import compare, timed
from torch import Tensor
from transformers import AutoModelForCausalLM

import ffnmem
from ffnmem.interventions.windows import windows
from ffnmem.model.kernels import fast_forwards
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import overriding
from ffnmem.tracing.corruption import corruption

NAME = "openai-community/gpt2"
# The subject comes first, which is the dearest case: no position can be skipped.
FACT = ffnmem.Fact("The Space Needle is located in the city of", "Seattle", subject="The Space Needle")
MODULES = {"residual": "", "ffn": "mlp.c_proj", "attention": "attn.c_proj"}
SAMPLES = 10


@torch.inference_mode()
def loop(plain: torch.nn.Module, prompt: Prompt, noise: Tensor, cells: pd.DataFrame) -> np.ndarray:
    blocks = plain.transformer.h
    embedded = plain.transformer.wte(torch.tensor([prompt.ids]))
    clean = {}

    def probability(inputs: Tensor, hooks: list) -> float:
        with ExitStack() as stack:
            for site, layer, hook in hooks:
                module = blocks[layer].get_submodule(MODULES[site])
                stack.enter_context(module.register_forward_hook(partial(hook, site, layer)))
            logits = plain(inputs_embeds=inputs, use_cache=False).logits
        return logits[:, -1].softmax(-1)[:, prompt.targets[0]].mean().item()

    def keep(site: str, layer: int, _module: object, _inputs: object, output: Tensor) -> None:
        clean[site, layer] = output[0]

    def restore(
        position: int, site: str, layer: int, _module: object, _inputs: object, output: Tensor
    ) -> None:
        output[:, position] = clean[site, layer][position]

    probability(embedded, [(site, layer, keep) for site in MODULES for layer in range(len(blocks))])
    probs = []
    for cell in cells.itertuples():
        layers = windows(len(blocks), 1 if cell.site == "residual" else None)[cell.layer]
        hooks = [(cell.site, layer, partial(restore, cell.position)) for layer in layers]
        probs.append(probability(embedded + noise, hooks))
    return np.array(probs)


def main(every: int = 7) -> None:
    """The loop runs on one cell in `every`, and its time is scaled up: each of its cells costs the same."""
    model = ffnmem.load_model(NAME, device="cpu")
    plain = AutoModelForCausalLM.from_pretrained(NAME).eval()
    (prompt,) = encode(model, FACT)
    corrupted = corruption(model, [prompt], samples=SAMPLES, noise=3.0, swap=None, seed=0)(prompt)
    noise = torch.stack([run.noise for run in corrupted])
    loop(plain, prompt, noise, ffnmem.trace(model, FACT, samples=1, at="answer")[:2])  # warm both up

    for sites in (["residual"], list(MODULES)):
        table, ours = timed(partial(ffnmem.trace, model, FACT, sites=sites, samples=SAMPLES))
        cells = table[::every]
        probs, theirs = timed(partial(loop, plain, prompt, noise, cells))
        gap = np.abs(probs - cells["prob"]).max()
        if not gap < 1e-4:
            raise SystemExit(f"The trace differs from the loop by {gap:.1e}.")
        with overriding(fast_forwards(plain.modules())):
            _, same_kernels = timed(partial(loop, plain, prompt, noise, cells))
        peer = f"a plain loop (timed on {len(cells)} of {len(table)} cells, equal within {gap:.0e})"
        work = f"Trace {', '.join(sites)} ({len(prompt)} tokens, {SAMPLES} samples)"
        compare(work, ours, peer, theirs * len(table) / len(cells))
        compare(work, ours, "that loop on ffnmem's kernels", same_kernels * len(table) / len(cells))
    _, seconds = timed(partial(ffnmem.trace, model, FACT, samples=SAMPLES, method="gradient"))
    print(f"The gradient estimate of all three sites: {seconds:.2g} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=7, help="run the loop on one cell in this many")
    main(parser.parse_args().every)
