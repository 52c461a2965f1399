"""Relevance patching (Rezaei Jafari et al. 2025)."""

from ffnmem.attribution.gradient import gradient
from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.relevance import relevance_rules
from ffnmem.model.prompts import Prompt


def relp(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """a · ∂ log p / ∂a, in nats, with the backward pass of layer-wise relevance propagation.

    That backward pass treats each norm's scale and each nonlinearity's gain f(x)/x as constants. In a gated
    FFN, each of the two factors of the product gets half of the gradient.
    """
    with relevance_rules(batch.model):
        return gradient(batch, request)
