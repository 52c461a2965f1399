"""Gradient × activation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.prompts import Prompt
from ffnmem.model.reading import every_layer
from ffnmem.model.variants import Variant


def gradient(
    batch: Batch[Prompt], request: Request, objective: Callable[[Prompt, Tensor], Tensor] | None = None
) -> list[Scores]:
    """a · ∂ log p / ∂a: the first-order estimate, in nats, of the fall when the neuron is zeroed."""
    variants = [
        Variant(
            prompt,
            reads=every_layer(batch.model, prompt.positions(request.at)),
            objective=objective and partial(objective, prompt),
        )
        for prompt in batch.prompts
    ]
    scores = []
    for outcome in batch.run(variants, gradient=True):
        values = torch.stack(outcome.values)
        scores.append(Scores(values, request.pooled(values * torch.stack(outcome.gradients))))
    return scores
