"""Log-probability increase (Yu and Ananiadou 2024)."""

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.attribution.scores import Request, Scores
from ffnmem.model.engine import Batch
from ffnmem.model.model import Model
from ffnmem.model.prompts import Prompt
from ffnmem.model.reading import read_sites
from ffnmem.model.relevance import stream_with

_STATES_AT_A_TIME = 150


def logprob_increase(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """log p(answer | h + a·v) − log p(answer | h), in nats, where h is the stream before the FFN."""
    model, scores = batch.model, []
    read = read_sites(batch, "answer", "neurons", "middle", "ffn")
    with model.network.running():
        for prompt, seen in zip(batch.prompts, read, strict=True):
            activations, streams, outputs = seen["neurons"], seen["middle"], seen["ffn"]
            increase = torch.full_like(activations, torch.nan)
            for layer, wanted in enumerate(request.wanted(model, prompt)[:, 0]):
                for place, target in enumerate(prompt.targets):
                    parts = activations[layer, place, wanted, None] * model.values(layer)[wanted]
                    parts = torch.cat([parts.new_zeros(1, model.d_model), parts])
                    terms = (streams[layer, place], parts, outputs[layer, place])
                    states = stream_with(model, layer, *(term.to(model.dtype) for term in terms))
                    logprob = _read(model, states, target)
                    increase[layer, place, wanted] = logprob[1:] - logprob[0]
            scores.append(Scores(activations, request.pooled(increase)))
    return scores


def _read(model: Model, states: Float[Tensor, "state model"], target: int) -> Float[Tensor, " state"]:
    found = []
    for some in states.split(_STATES_AT_A_TIME):
        logits = model.network.head(some).float()
        found.append(torch.log_softmax(logits, -1, out=logits)[:, target].clone())
    return torch.cat(found)
