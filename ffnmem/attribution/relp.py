"""Relevance patching (Rezaei Jafari et al. 2025)."""

from ffnmem.attribution.gradient import gradient
from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.relevance import relevance_rules
from ffnmem.model.prompts import Prompt


def relp(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """a · ∂ log p / ∂a, in nats, with another backward pass.

    It holds each norm's scale and each nonlinearity's gain f(x)/x, and gives each side of a gate half.
    """
    with relevance_rules(batch.model):
        return gradient(batch, request)
