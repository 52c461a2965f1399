"""Integrated gradients, one layer at a time (Dai et al. 2022)."""

import torch

from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.prompts import Prompt
from ffnmem.model.variants import Change, Read, Variant


def integrated_gradients(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """a · mean of ∂p/∂a as the layer's activations are scaled by 0, 1/n, …, (n − 1)/n."""
    steps, layers = request.steps or 20, range(batch.model.n_layers)
    batch.keep_trunk()
    scores = []
    for prompt in batch.prompts:
        at = prompt.positions(request.at)
        variants = [
            Variant(prompt, [Change("neurons", layer, at, scale=step / steps)], [Read("neurons", layer, at)])
            for layer in layers
            for step in range(steps)
        ]
        outcomes = batch.run(variants, gradient=True)
        values = torch.stack([outcome.values[0] for outcome in outcomes[::steps]])
        slopes = torch.stack([o.prob * o.gradients[0] for o in outcomes]).unflatten(0, (-1, steps)).mean(1)
        scores.append(Scores(values, request.pooled(values * slopes)))
    return scores
