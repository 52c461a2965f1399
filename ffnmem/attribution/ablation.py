"""The exact effect of zeroing each neuron alone."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import read_site
from ffnmem.engine.variants import Change, Variant
from ffnmem.model.prompts import Prompt
from ffnmem.progress import progress

_VARIANTS_AT_A_TIME = 2**13


def ablation(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """log p − log p with the neuron alone zeroed, in nats."""
    batch.keep_trunk()
    values = read_site(batch, request.at, request.site)
    wanted = [request.wanted(batch.model, prompt) for prompt in batch.prompts]
    return list(map(Scores, values, zero_each(batch, request, wanted, values)))


def zero_each(
    batch: Batch[Prompt],
    request: Request,
    chosen: Sequence[Bool[Tensor, "layer place neuron"]],
    values: Sequence[Float[Tensor, "layer position entry"]],
) -> list[Float[Tensor, "layer place neuron"]]:
    """For each prompt, the fall in log-probability for its chosen neurons, and NaN for the others.

    A neuron whose `values` are zero already, as those of most experts are, costs no pass.
    """
    silent = [request.pooled(own.abs()) == 0 for own in values]
    falls = [torch.where(mask, 0.0, torch.nan) for mask in chosen]
    # Another answer's input has other tokens, at which a neuron may fire.
    chosen = [
        mask if p.others else mask & ~own for p, mask, own in zip(batch.prompts, chosen, silent, strict=True)
    ]
    site, size = request.site, batch.model.head_size if request.heads else 1
    entries = np.arange(chosen[0].shape[-1] * size).reshape(-1, size)

    def zeroed(prompt: Prompt, mask: Tensor) -> Iterator[Variant]:
        places = request.places(prompt)
        yield Variant(prompt)
        for layer, place, unit in mask.nonzero().tolist():
            yield Variant(prompt, (Change(site, layer, places[place], entries[unit], 0.0),))

    sizes = [1 + int(mask.sum()) for mask in chosen]
    variants = chain.from_iterable(map(zeroed, batch.prompts, chosen))
    logprobs = []
    with progress("Zeroing each neuron", sum(sizes)) as advance:
        while some := list(islice(variants, _VARIANTS_AT_A_TIME)):
            logprobs.append(torch.tensor([outcome.score for outcome in batch.run(some)], dtype=torch.float64))
            advance(len(some))
    return [
        fall.masked_scatter_(mask, (own[0] - own[1:]).float().to(mask.device))
        for fall, mask, own in zip(falls, chosen, torch.cat(logprobs).split(sizes), strict=True)
    ]
