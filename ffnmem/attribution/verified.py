"""Screen by gradient, then measure each candidate exactly (after Kramár et al. 2024)."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ffnmem.attribution.ablation import zero_each
from ffnmem.attribution.gradient import slopes
from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.model.prompts import Prompt

CANDIDATES_PER_RESULT = 3
FEWEST_CANDIDATES = 200


def verified(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """The exact fall in log-probability, in nats, when the neuron alone is zeroed.

    Only candidate neurons are measured. Most are the best by gradient × activation, which is returned as
    `estimate`. For a large activation this estimate can even have the wrong sign, so a quarter of the
    candidates are instead the neurons with the largest |a| × the layer's RMS gradient.
    """
    screens, chosen = [], []
    for prompt, outcome in zip(batch.prompts, slopes(batch, request, keep=True), strict=True):
        a, slope = torch.stack(outcome.values), torch.stack(outcome.gradients)
        wanted = request.wanted(batch.model, prompt)
        count = max(FEWEST_CANDIDATES, CANDIDATES_PER_RESULT * (request.top_k or wanted.numel()))
        estimate = request.pooled(torch.stack(outcome.products))
        large = _best(request.pooled(a.abs() * slope.norm(dim=-1, keepdim=True)), wanted, count // 4)
        chosen.append(_best(estimate.masked_fill(large, torch.inf), wanted, count))
        screens.append((a, {"estimate": estimate}))
    falls = zero_each(batch, request, chosen, [a for a, _ in screens])
    return [Scores(a, fall, columns) for (a, columns), fall in zip(screens, falls, strict=True)]


def _best(
    scores: Float[Tensor, "layer place neuron"], among: Bool[Tensor, "layer place neuron"], count: int
) -> Bool[Tensor, "layer place neuron"]:
    best = scores.where(among, -torch.inf).flatten().topk(min(count, int(among.sum()))).indices
    return among.new_zeros(among.numel()).index_fill_(0, best, True).view(among.shape)
