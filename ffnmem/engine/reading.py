"""Common things to read from a model: answers, a site in every layer, and neurons' means on ordinary text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import Batch, batches, scan
from ffnmem.engine.sides import combined
from ffnmem.engine.variants import Outcome, Read, Variant
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.wording import language_of
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.places import At
from ffnmem.model.prompts import Passage, Prompt, excerpts

States = dict[Site, Float[Tensor, "layer position unit"]]


def ranked_answers(model: Model, prompts: Iterable[Prompt]) -> dict[Prompt, Outcome]:
    """Each unchanged prompt's outcome, with its rank.

    Prompts with the same input tokens share one forward pass. This covers all of a wording's one-token
    answers and, in a masked model, all its answers of equal length.
    """
    sharing: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Prompt]] = {}
    prompts = list(prompts)
    for side in (side for prompt in prompts for side in prompt.sides):
        sharing.setdefault((side.ids, side.answer), []).append(side)
    found = {}
    for batch in batches(model, sorted((replace(alike[0]) for alike in sharing.values()), key=len)):
        outcomes = batch.run(map(Variant, batch.prompts), ranks=True, distribution=True)
        for first, outcome in zip(batch.prompts, outcomes, strict=True):
            assert outcome.log_probs is not None
            for prompt in sharing[first.ids, first.answer]:
                own = outcome.log_probs[range(len(prompt.targets)), prompt.targets]
                ahead = int((outcome.log_probs > own[:, None]).sum(1).max())
                rank = 1 + max(ahead, outcome.prediction != prompt.targets)  # a tie isn't first place
                found[prompt] = replace(outcome, logprob=sum(own.tolist()), rank=rank, log_probs=None)
    return {p: combined(Variant(p), [found[side] for side in p.sides]) for p in dict.fromkeys(prompts)}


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


def ordinary_text(prompt: Passage) -> list[str]:
    """The package's own text in the prompt's language."""
    return bundled_corpus(language_of(prompt.text if isinstance(prompt, Prompt) else prompt.sentence))


def ordinary_positions(model: Model, excerpt: Passage) -> range:
    """An excerpt's own positions, less a causal model's first, whose activations dwarf all others."""
    return range(max(excerpt.body.start, int(not model.masked)), excerpt.body.stop)


def mean_activations(
    model: Model, corpus: Corpus | None, site: Site = "neurons"
) -> Float[Tensor, "layer unit"]:
    sums: list[Any] = [0] * model.n_layers
    counts = torch.zeros(model.n_layers, 1)

    def add(rows: Sequence[Passage], layer: int, activations: Tensor) -> None:
        own = ordinary_tokens(model, rows, activations)
        sums[layer] += own.sum(0).to(model.device)
        counts[layer] += len(own)

    scan(model, excerpts(model, read_corpus(corpus)), add, site=site)
    if not counts.all():
        raise ValueError("The corpus has too little text to take a mean over.")
    return torch.stack(sums) / counts.to(model.device)


def ordinary_tokens(
    model: Model, rows: Sequence[Passage], x: Float[Tensor, "row position unit"]
) -> Float[Tensor, "token unit"]:
    """What a scan shows, at the rows' `ordinary_positions` alone."""
    kept = (ordinary_positions(model, excerpt) for excerpt in rows)
    return torch.cat([row[own.start : own.stop] for row, own in zip(x, kept, strict=True)]).float()
