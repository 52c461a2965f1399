"""The vocabulary head, run only where answers are predicted."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.model.forward import Branch
from ffnmem.model.model import Model

# On a CPU, larger blocks come fresh from the operating system each time, and faulting them in is slow.
_CPU_LOGIT_BYTES = 30 * 2**20
_FEWEST_POSITIONS = 96


def read_answers(
    model: Model,
    branches: Sequence[Branch],
    hidden: Float[Tensor, "answer model"],
    *,
    gradient: bool,
    ranks: bool,
    distribution: bool,
) -> Float[Tensor, "answer model"]:
    """Fill in each branch's outcome. With `gradient`, return its objective's gradient in `hidden`."""
    slopes, done = torch.zeros_like(hidden), 0
    for group in _groups(model, [branch for branch in branches if branch.variant.prompt.answer]):
        sizes = [len(branch.variant.prompt.answer) for branch in group]
        part = slice(done, done := done + sum(sizes))
        states = hidden[part].detach().requires_grad_(gradient)
        targets = torch.tensor([t for b in group for t in b.variant.prompt.targets], device=hidden.device)
        with torch.set_grad_enabled(gradient):
            log_probs = model.network.head(states).log_softmax(-1, dtype=torch.float32)
            chosen = log_probs.gather(1, targets[:, None])
            total = _objectives(group, log_probs, chosen, sizes)
        if gradient:
            slopes[part] = torch.autograd.grad(total, states)[0]
        log_probs, chosen = log_probs.detach(), chosen.detach()
        if chosen.isnan().any():
            raise ValueError(f"{model.name} overflowed in {model.dtype} and gave NaN. Load it in float32.")

        logprob = chosen.flatten().tolist()
        if ranks:
            rank = ((log_probs > chosen).sum(1, dtype=torch.int32) + 1).tolist()
            top = log_probs.max(1).indices.tolist()
        end = 0
        for branch, size in zip(group, sizes, strict=True):
            own, outcome = slice(end, end := end + size), branch.outcome
            outcome.logprob = sum(logprob[own])
            if ranks:
                outcome.rank, outcome.prediction = max(rank[own]), tuple(top[own])
            if distribution:
                outcome.log_probs = log_probs[own]
    return slopes


def _objectives(group: list[Branch], log_probs: Tensor, chosen: Tensor, sizes: list[int]) -> Tensor:
    if all(branch.variant.objective is None for branch in group):
        return chosen.sum()
    terms = []
    for branch, own, answer in zip(group, log_probs.split(sizes), chosen.split(sizes), strict=True):
        terms.append(answer.sum() if branch.variant.objective is None else branch.variant.objective(own))
        branch.outcome.objective = terms[-1].item()
    return torch.stack(terms).sum()


def _groups(model: Model, branches: list[Branch]) -> Iterator[list[Branch]]:
    budget = _CPU_LOGIT_BYTES if model.device.type == "cpu" else model.memory // 8
    most = max(_FEWEST_POSITIONS, budget // (4 * model.network.hf.config.vocab_size))
    total = sum(len(branch.variant.prompt.answer) for branch in branches)
    even = total / max(1, -(-total // most))
    group: list[Branch] = []
    size = 0
    for branch in branches:
        group.append(branch)
        size += len(branch.variant.prompt.answer)
        if size >= even:
            yield group
            group, size = [], 0
    if group:
        yield group
