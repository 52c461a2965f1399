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
    falls = zero_each(batch, request, [request.wanted(batch.model, prompt) for prompt in batch.prompts])
    return list(map(Scores, read_site(batch, request.at, request.site), falls))


def zero_each(
    batch: Batch[Prompt], request: Request, chosen: Sequence[Bool[Tensor, "layer place neuron"]]
) -> list[Float[Tensor, "layer place neuron"]]:
    """For each prompt, the fall in log-probability for its chosen neurons, and NaN for the others."""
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
        torch.full(mask.shape, torch.nan, device=mask.device).masked_scatter_(
            mask, (own[0] - own[1:]).float().to(mask.device)
        )
        for mask, own in zip(chosen, torch.cat(logprobs).split(sizes), strict=True)
    ]
