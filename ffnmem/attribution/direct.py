"""Direct logit attribution."""

from jaxtyping import Float
from torch import Tensor

from ffnmem.attribution.gradient import gradient
from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.relevance import direct_paths
from ffnmem.model.prompts import Passage, Prompt


def direct(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """a · v · the answer's unembedding: what the neuron adds to the answer's logits by the residual stream.

    The value v passes every norm on its way, each at the scale that it has on this prompt. Logits are
    measured from the vocabulary's mean, because raising them all changes no probability.
    """
    with direct_paths(batch.model):
        return gradient(batch, request, _centred_logits)


def _centred_logits(prompt: Passage, log_probs: Float[Tensor, "answer vocabulary"]) -> Tensor:
    return log_probs[range(len(prompt.targets)), list(prompt.targets)].sum() - log_probs.mean(1).sum()
