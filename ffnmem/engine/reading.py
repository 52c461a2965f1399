"""Common things to read from a model: answers, a site in every layer, and neurons' means on ordinary text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import Batch, batches, scan
from ffnmem.engine.variants import Outcome, Read, Variant
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.wording import language_of
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import At, Excerpt, Prompt, excerpts

States = dict[Site, Float[Tensor, "layer position unit"]]


def ranked_answers(model: Model, prompts: Iterable[Prompt]) -> dict[Prompt, Outcome]:
    """Each unchanged prompt's outcome, with its rank.

    A wording's answers of one token, and in a masked model all of one length, need one pass between them.
    """
    sharing: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Prompt]] = {}
    for prompt in prompts:
        sharing.setdefault((prompt.ids, prompt.answer), []).append(prompt)
    found = {}
    for batch in batches(model, sorted((alike[0] for alike in sharing.values()), key=len)):
        outcomes = batch.run(map(Variant, batch.prompts), ranks=True, distribution=True)
        for first, outcome in zip(batch.prompts, outcomes, strict=True):
            assert outcome.log_probs is not None
            for prompt in sharing[first.ids, first.answer]:
                own = outcome.log_probs[range(len(prompt.targets)), prompt.targets]
                ahead = int((outcome.log_probs > own[:, None]).sum(1).max())
                rank = 1 + max(ahead, outcome.prediction != prompt.targets)  # a tie isn't first place
                found[prompt] = replace(outcome, logprob=sum(own.tolist()), rank=rank, log_probs=None)
    return found


def every_layer(model: Model, positions: Sequence[int], *sites: Site) -> list[Read]:
    """Reads of the sites, which `by_site` gathers."""
    return [Read(site, layer, positions) for site in sites for layer in range(model.n_layers)]


def by_site(model: Model, sites: Sequence[Site], tensors: Sequence[Tensor]) -> States:
    depth = model.n_layers
    return {site: torch.stack(list(tensors[n * depth : (n + 1) * depth])) for n, site in enumerate(sites)}


def read_sites(batch: Batch[Prompt], at: At, *sites: Site) -> list[States]:
    """The sites' values for each prompt. `"middle"` is the residual stream once attention has been added."""
    if "middle" in sites and batch.model.network.parallel:
        parts = read_sites(batch, at, *{*sites, "input", "attention"} - {"middle"})
        return [states | {"middle": states["input"] + states["attention"]} for states in parts]
    variants = [Variant(p, reads=every_layer(batch.model, p.positions(at), *sites)) for p in batch.prompts]
    return [by_site(batch.model, sites, outcome.values) for outcome in batch.run(variants, head=False)]


def read_site(
    batch: Batch[Prompt], at: At, site: Site = "neurons"
) -> list[Float[Tensor, "layer position unit"]]:
    return [states[site] for states in read_sites(batch, at, site)]


def ordinary_text(prompt: Prompt) -> list[str]:
    """The package's own text in the prompt's language."""
    return bundled_corpus(language_of(prompt.text))


def ordinary_positions(model: Model, excerpt: Excerpt) -> range:
    """An excerpt's own positions, less a causal model's first, whose activations dwarf all others."""
    return range(max(excerpt.body.start, int(not model.masked)), excerpt.body.stop)


def mean_activations(model: Model, corpus: Corpus) -> Float[Tensor, "layer neuron"]:
    totals = torch.zeros(model.n_layers, model.n_neurons, dtype=torch.float64)
    counts = torch.zeros(model.n_layers, 1)

    def add(rows: Sequence[Excerpt], layer: int, activations: Tensor) -> None:
        for excerpt, row in zip(rows, activations, strict=True):
            own = ordinary_positions(model, excerpt)
            totals[layer] += row[own.start : own.stop].sum(0, dtype=torch.float32).cpu()
            counts[layer] += len(own)

    scan(model, excerpts(model, read_corpus(corpus)), add)
    if not counts.all():
        raise ValueError("The corpus has too little text to take a mean over.")
    return (totals / counts).float().to(model.device)
