"""Log-probability increase (Yu and Ananiadou 2024)."""

from dataclasses import replace
from itertools import islice, product

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.memory import logit_rows
from ffnmem.engine.reading import States, read_sites
from ffnmem.engine.relevance import stream_with
from ffnmem.engine.sides import carried
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


def logprob_increase(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """log p(answer | h + a·v) − log p(answer | h), in nats, where h is the stream before the FFN."""
    model, scores = batch.model, []
    model.require("parts", "logprob_increase")
    sides = Batch(model, [replace(side) for prompt in batch.prompts for side in prompt.sides])
    read = iter(read_sites(sides, "answer", "neurons", "middle", "ffn"))
    with model.network.running():
        for prompt in batch.prompts:
            wanted, seen = request.wanted(model, prompt)[:, 0], list(islice(read, len(prompt.sides)))
            increase = _increase(model, prompt, seen[0], wanted)
            if prompt.contested:
                rival = prompt.sides[-1]
                rows = torch.tensor(carried(prompt, rival, prompt.answer)[0], device=model.device)
                increase.index_add_(1, rows, _increase(model, rival, seen[-1], wanted), alpha=-1)
            scores.append(Scores(seen[0]["neurons"], request.pooled(increase)))
    return scores


def _increase(model: Model, prompt: Prompt, seen: States, wanted: Bool[Tensor, "layer neuron"]) -> Tensor:
    increase = torch.zeros_like(seen["neurons"])
    pairs = (wanted & seen["neurons"].any(1)).nonzero()  # A silent neuron adds nothing.
    counts = np.bincount(pairs[:, 0].cpu().numpy(), minlength=model.n_layers).tolist()
    neurons = pairs[:, 1].split(counts)
    # The head is slow on a few states, so layers with few wanted neurons share a call.
    together = max(1, logit_rows(model) // (1 + max(counts)))
    for start, (place, target) in product(range(0, model.n_layers, together), enumerate(prompt.targets)):
        layers = range(model.n_layers)[start : start + together]
        states = [_states(model, seen, layer, place, neurons[layer]) for layer in layers]
        logprobs = _read(model, torch.cat(states), target).split([len(own) for own in states])
        for layer, logprob in zip(layers, logprobs, strict=True):
            increase[layer, place, neurons[layer]] = logprob[1:] - logprob[0]
    return increase


def _states(
    model: Model, seen: States, layer: int, place: int, neurons: Int[Tensor, " neuron"]
) -> Float[Tensor, "state model"]:
    """The block's output with no neuron's part in it, and then with each of the neurons' alone."""
    parts = seen["neurons"][layer, place, neurons, None] * model.values(layer, neurons)
    parts = torch.cat([parts.new_zeros(1, model.d_model), parts])
    terms = (seen["middle"][layer, place], parts, seen["ffn"][layer, place])
    return stream_with(model, layer, *(term.to(model.arithmetic) for term in terms))


def _read(model: Model, states: Float[Tensor, "state model"], target: int) -> Float[Tensor, " state"]:
    found = []
    for some in states.split(logit_rows(model)):
        logits = model.network.head(some).float()
        found.append(torch.log_softmax(logits, -1, out=logits)[:, target].clone())
    return torch.cat(found)
