"""Gradient × activation."""

import torch

from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.prompts import Prompt
from ffnmem.model.reading import every_layer
from ffnmem.model.variants import Variant


def gradient(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """a · ∂ log p / ∂a: the first-order estimate, in nats, of the fall when the neuron is zeroed."""
    variants = [Variant(p, reads=every_layer(batch.model, p.positions(request.at))) for p in batch.prompts]
    scores = []
    for outcome in batch.run(variants, gradient=True):
        values = torch.stack(outcome.values)
        scores.append(Scores(values, request.pooled(values * torch.stack(outcome.gradients))))
    return scores
