"""Gradient × activation."""

import torch

from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import every_layer
from ffnmem.engine.variants import Objective, Outcome, Variant
from ffnmem.model.prompts import Prompt


def gradient(batch: Batch[Prompt], request: Request, objective: Objective | None = None) -> list[Scores]:
    """a · ∂ log p / ∂a: the first-order estimate, in nats, of the fall when the neuron is zeroed."""
    found = slopes(batch, request, objective)
    return [Scores(torch.stack(one.values), request.pooled(torch.stack(one.products))) for one in found]


def slopes(
    batch: Batch[Prompt],
    request: Request,
    objective: Objective | None = None,
    *,
    gradient: bool = True,
    keep: bool = False,
) -> list[Outcome]:
    """Each prompt's activations in every layer, and the gradient in them of its score or of `objective`."""
    reads = {p: every_layer(batch.model, p.positions(request.at), request.site) for p in batch.prompts}
    return batch.run(
        (Variant(p, reads=reads[p], objective=objective) for p in batch.prompts), gradient=gradient, keep=keep
    )
