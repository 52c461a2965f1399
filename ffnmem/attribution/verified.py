"""Screen by gradient, then measure each candidate exactly (after Kramár et al. 2024)."""

import torch

from ffnmem.attribution.ablation import zero_each
from ffnmem.attribution.gradient import gradient
from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.prompts import Prompt

CANDIDATES_PER_RESULT = 3
FEWEST_CANDIDATES = 200


def verified(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """The exact fall in log-probability, in nats, when the neuron alone is zeroed."""
    batch.keep_trunk()
    screens, chosen = gradient(batch, request), []
    for prompt, screen in zip(batch.prompts, screens, strict=True):
        wanted = request.wanted(batch.model, prompt)
        count = max(FEWEST_CANDIDATES, CANDIDATES_PER_RESULT * (request.top_k or wanted.numel()))
        best = screen.score.where(wanted, -torch.inf).flatten().topk(min(count, int(wanted.sum()))).indices
        chosen.append(wanted.new_zeros(wanted.numel()).index_fill_(0, best, True).view(wanted.shape))
    falls = zero_each(batch, request, chosen)
    return [Scores(s.activation, fall, {"estimate": s.score}) for s, fall in zip(screens, falls, strict=True)]
