"""Common things to read from a model: a site in every layer, and neurons' means on ordinary text."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.wording import language_of
from ffnmem.model.engine import Batch, scan
from ffnmem.model.model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import At, Excerpt, Prompt, excerpts
from ffnmem.model.variants import Read, Variant


def every_layer(model: Model, positions: Sequence[int], site: Site = "neurons") -> list[Read]:
    return [Read(site, layer, positions) for layer in range(model.n_layers)]


def read_site(
    batch: Batch[Prompt], at: At, site: Site = "neurons"
) -> list[Float[Tensor, "layer position unit"]]:
    """A site's values for each prompt. `"middle"` is the residual stream once attention has been added."""
    if site == "middle" and batch.model.network.parallel:
        return list(map(torch.add, read_site(batch, at, "input"), read_site(batch, at, "attention")))
    variants = [Variant(p, reads=every_layer(batch.model, p.positions(at), site)) for p in batch.prompts]
    return [torch.stack(outcome.values) for outcome in batch.run(variants)]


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
