"""Screen by gradient, then measure each candidate exactly (after Kramár et al. 2024)."""

import torch

from ffnmem.attribution.gradient import gradient
from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.prompts import Prompt
from ffnmem.model.variants import Change, Variant

CANDIDATES_PER_RESULT = 3
FEWEST_CANDIDATES = 200


def verified(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """The exact fall in log-probability, in nats, when the neuron alone is zeroed."""
    batch.keep_trunk()
    scores = []
    for prompt, screen in zip(batch.prompts, gradient(batch, request), strict=True):
        estimates, positions = screen.score, prompt.positions(request.at)
        count = max(FEWEST_CANDIDATES, CANDIDATES_PER_RESULT * (request.top_k or estimates.numel()))
        chosen = estimates.flatten().topk(min(count, estimates.numel())).indices
        index = torch.unravel_index(chosen, estimates.shape)
        variants = [Variant(prompt)]
        for layer, place, neuron in zip(*(axis.tolist() for axis in index), strict=True):
            at = positions[place : place + 1] if request.by_position else positions
            variants.append(Variant(prompt, [Change("neurons", layer, at, (neuron,), scale=0.0)]))
        clean, *zeroed = batch.run(variants)
        exact = torch.full_like(estimates, torch.nan)
        exact[index] = exact.new_tensor([clean.logprob - outcome.logprob for outcome in zeroed])
        scores.append(Scores(screen.activation, exact))
    return scores
