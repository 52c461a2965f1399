"""Gradient × activation."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import every_layer
from ffnmem.engine.variants import Variant
from ffnmem.model.prompts import At, Prompt

Objective = Callable[[Prompt, Float[Tensor, "answer vocabulary"]], Float[Tensor, ""]]


def gradient(batch: Batch[Prompt], request: Request, objective: Objective | None = None) -> list[Scores]:
    """a · ∂ log p / ∂a: the first-order estimate, in nats, of the fall when the neuron is zeroed."""
    return [Scores(a, request.pooled(a * slope)) for a, slope in slopes(batch, request.at, objective)]


def slopes(
    batch: Batch[Prompt], at: At, objective: Objective | None = None
) -> Iterator[tuple[Float[Tensor, "layer position neuron"], Float[Tensor, "layer position neuron"]]]:
    """Each prompt's activations, and the gradient in them of log p or of `objective`."""
    variants = [
        Variant(
            p,
            reads=every_layer(batch.model, p.positions(at), "neurons"),
            objective=objective and partial(objective, p),
        )
        for p in batch.prompts
    ]
    for outcome in batch.run(variants, gradient=True):
        yield torch.stack(outcome.values), torch.stack(outcome.gradients)
