"""Time integrated gradients and exact ablation beside other tools. Needs `pip install -e '.[benchmark]'`.

Each other tool's time grows in step with its tokens or neurons, so it is timed on a sample and scaled up.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import pandas as pd
import torch
from _facts import BERT, GPT2, dense, distance, one_token_facts
from _peers import STEPS, Peers
from _profiling import peak_rates, profiled
from _timing import compare, timed
from torch import Tensor

import ffnmem
from ffnmem.model import kernels
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.quiet import quiet_libraries

TEN_TOKENS = {
    BERT: ffnmem.Fact("The capital of France is called", "Paris"),
    GPT2: ffnmem.Fact("The Eiffel Tower is in the city of", "Paris"),
}


def adaptive(model: ffnmem.Model, peers: Peers, peak: float, sample: int) -> None:
    """The default integrated gradients over 16 prompts."""
    facts = one_token_facts(model, 16)
    prompts = encode(model, facts)
    integrate = partial(ffnmem.attribute, model, method="integrated_gradients")
    label = f"{model.name}, 16 prompts, adaptive integrated gradients"
    ours = ours_timed(label, partial(integrate, facts), peak, repeats=2)[1]

    some = prompts[:sample]
    expected = dense(model, integrate(facts[:sample], steps=STEPS, top_k=None))
    sizes = {size: partial(peers.knowledge_neurons, batch_size=size) for size in (5, 10, 20)}
    best = min(sizes, key=lambda size: timed(partial(sizes[size], some[0], model.n_layers // 2))[1])
    # Each tool, and how near it must come. `Peers.knowledge_neurons` says why that one differs.
    tools = {
        "plain loop": (peers.plain_loop, 0.001),
        f"knowledge-neurons (batch {best})": (sizes[best], 0.1 if model.masked else torch.inf),
        "Captum": (peers.captum, 0.001),
        "TransformerLens hooks": (peers.hooks, 0.001),
    }
    for name, (tool, allowed) in tools.items():
        memory = profiled(partial(tool, some[0], 0)).memory
        found, seconds = timed(partial(every_layer, model, tool, some))
        off = agree(name, distance(found, expected).max(), allowed)
        compare(label, ours, name, seconds * sum(map(len, prompts)) / sum(map(len, some)))
        print(f"  {off:.2%} from steps={STEPS}; tensors peak at {memory / 1e6:.0f} MB")


def throughput(model: ffnmem.Model, peers: Peers, peak: float, sample: int) -> None:
    """The same over enough prompts to fill each round's passes."""
    work = partial(ffnmem.attribute, model, one_token_facts(model, 64), method="integrated_gradients")
    ours_timed(f"{model.name}, 64 prompts, adaptive integrated gradients", work, peak)


def steps(model: ffnmem.Model, peers: Peers, peak: float, sample: int) -> None:
    """The paper's 20 points on one prompt."""
    fact = TEN_TOKENS[model.name]
    prompts = encode(model, fact)
    label = f"{model.name}, one prompt of {len(prompts[0])} tokens, steps={STEPS}"
    work = partial(ffnmem.attribute, model, fact, method="integrated_gradients", steps=STEPS, top_k=None)
    table, ours = ours_timed(label, work, peak, repeats=2)
    found, theirs = timed(partial(every_layer, model, peers.plain_loop, prompts))
    off = agree("plain loop", distance(dense(model, table), found).max(), 0.001)
    compare(label, ours, "plain loop", theirs)
    print(f"  {off:.4%} apart")


def ablation(model: ffnmem.Model, peers: Peers, peak: float, sample: int) -> None:
    """Every neuron zeroed alone, and what `verified` finds of the top 20."""
    if model.masked:
        return
    fact = TEN_TOKENS[model.name]
    (prompt,) = encode(model, fact)
    label = f"{model.name}, one prompt of {len(prompt)} tokens, exact ablation"
    table, ours = ours_timed(
        label, partial(ffnmem.attribute, model, fact, method="ablation", top_k=None), peak
    )
    falls, clean = dense(model, table)[0], ffnmem.score(model, fact)["logprob"].item()

    rates = {}
    for rows in (32, 64, 128):
        for layer in range(0, model.n_layers, max(1, 6 // sample)):
            neurons = falls[layer].abs().topk(rows).indices
            logprobs, seconds = timed(partial(peers.hooked_ablation, prompt, layer, neurons))
            agree("hooks", (clean - logprobs.cpu() - falls[layer, neurons]).abs().max(), 0.001)
            rates[rows] = min(seconds / rows, rates.get(rows, torch.inf))
    best = min(rates, key=rates.__getitem__)
    compare(label, ours, f"TransformerLens hooks (batch {best})", rates[best] * len(table))
    memory = profiled(partial(peers.hooked_ablation, prompt, 0, torch.arange(best))).memory
    print(f"  within 0.001 nats; tensors peak at {memory / 1e6:.0f} MB")

    found, seconds = timed(partial(ffnmem.attribute, model, fact), repeats=2)
    shared = len(found[:20].merge(table[:20], on=["layer", "neuron"]))
    print(
        f"verified: {shared} of the true top 20 in {seconds:.3g} s, 1/{ours / seconds:.0f} of exact ablation"
    )


def ours_timed(
    label: str, work: Callable[[], Any], peak: float, repeats: int = 1
) -> tuple[pd.DataFrame, float]:
    """Time the work, and say what it multiplies and how much of its speed is the oneDNN kernel's."""
    profile = profiled(work)
    (table, seconds), onednn = timed(work, repeats), kernels._ONEDNN
    with mock.patch.object(kernels, "_ONEDNN", False):
        slower = timed(work)[1] if onednn else seconds
    rate = profile.flops / seconds
    print(
        f"\n{label}: {seconds:.3g} s, or {slower:.3g} s on torch's default kernel\n"
        f"  {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak; products take {profile.share:.0%} "
        f"of torch's time; tensors peak at {profile.memory / 1e6:.0f} MB"
    )
    return table, seconds


def every_layer(
    model: ffnmem.Model, tool: Callable[[Prompt, int], Tensor], prompts: Sequence[Prompt]
) -> Tensor:
    scores = [[tool(prompt, layer).detach() for layer in range(model.n_layers)] for prompt in prompts]
    return torch.stack([torch.stack(own) for own in scores]).cpu()


def agree(tool: str, difference: Tensor, allowed: float) -> float:
    if not difference <= allowed:
        raise SystemExit(f"{tool} differs from ffnmem by {difference:.2g}, so their times don't compare.")
    return difference.item()


WORKS = {work.__name__: work for work in (adaptive, throughput, steps, ablation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument("--models", nargs="+", choices=[BERT, GPT2], default=[BERT, GPT2])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--sample", type=int, choices=range(1, 17), default=1, help="prompts for the others")
    options = parser.parse_args()
    for name in options.models:
        model = ffnmem.load_model(name, device=options.device)
        with quiet_libraries():
            peers = Peers(model)
        rates = peak_rates(model.device)
        listed = ", ".join(f"{kernel} {rate / 1e9:.0f}" for kernel, rate in rates.items())
        print(f"\n{model.device}, {torch.get_num_threads()} threads. Peak GFLOP/s by kernel: {listed}")
        for work in options.works:
            WORKS[work](model, peers, max(rates.values()), options.sample)


if __name__ == "__main__":
    main()
