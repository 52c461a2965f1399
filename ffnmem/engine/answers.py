"""The vocabulary head, run only where answers are predicted."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ffnmem.engine.forward import Branch
from ffnmem.engine.memory import logit_rows
from ffnmem.model.language_model import Model


def read_answers(
    model: Model,
    branches: Sequence[Branch],
    hidden: Float[Tensor, "answer model"],
    *,
    gradient: bool,
    ranks: bool,
    distribution: bool,
) -> Float[Tensor, "answer model"]:
    """Fill in each branch's outcome. With `gradient`, return its objective's gradient in `hidden`.

    The logits are by far the largest tensor, so one buffer serves for them, their softmax and its gradient.
    """
    answering = [branch for branch in branches if branch.variant.prompt.answer]
    targets = torch.tensor(
        [t for b in answering for t in b.variant.prompt.targets], dtype=torch.long, device=hidden.device
    )
    slopes, done = torch.zeros_like(hidden), 0
    # Results stay on the device until the end, since each read from a GPU forces a synchronisation.
    logprobs, ranked, objectives = [], [], []
    for group in _groups(model, answering):
        part = slice(done, done := done + sum(len(branch.variant.prompt.answer) for branch in group))
        states, wanted = hidden[part].detach().requires_grad_(gradient), targets[part, None]
        with torch.set_grad_enabled(gradient):
            logits = model.network.head(states)
            edge = get_gradient_edge(logits) if gradient else None
        log_probs = logits.detach().float()
        torch.log_softmax(log_probs, -1, out=log_probs)
        logprobs.append(chosen := log_probs.gather(1, wanted))
        if ranks:
            best = log_probs.max(1).indices
            # Tokens can tie, and only the one that is predicted has rank 1.
            ahead = (log_probs > chosen).sum(1, dtype=torch.int32).maximum(best != wanted[:, 0])
            ranked.append(torch.stack([ahead + 1, best]))
        own_slopes = []
        for branch, own in _rows_of(group):
            if distribution:
                branch.outcome.log_probs = log_probs[own].clone()
            if branch.variant.objective is not None:
                objective = partial(branch.variant.objective, branch.variant.prompt)
                value, slope = _objective(objective, log_probs[own], gradient)
                objectives.append(value.reshape(1, 1).to(chosen))
                own_slopes.append((own, slope))
        if edge:
            in_logits = log_probs.exp_().neg_().scatter_add_(1, wanted, torch.ones_like(chosen))
            for own, slope in own_slopes:
                in_logits[own] = slope
            slopes[part] = torch.autograd.grad([edge], states, [in_logits.to(logits.dtype)])[0]
    if answering:
        numbers = torch.cat(logprobs + objectives).flatten().tolist()
        if any(map(math.isnan, numbers[:done])):
            raise ValueError(
                f"{model.name} gave NaN: a weight or an intervention is too large or not finite."
            )
        (rank, top), values = torch.cat(ranked, 1).tolist() if ranks else ((), ()), iter(numbers[done:])
        for branch, own in _rows_of(answering):
            outcome = branch.outcome
            outcome.logprob, outcome.objective = (
                sum(numbers[own]),
                next(values) if branch.variant.objective else math.nan,
            )
            outcome.rank, outcome.prediction = max(rank[own], default=0), tuple(top[own])
    return slopes


def _rows_of(branches: Sequence[Branch]) -> Iterator[tuple[Branch, slice]]:
    end = 0
    for branch in branches:
        yield branch, slice(end, end := end + len(branch.variant.prompt.answer))


def _objective(
    objective: Callable[[Tensor], Tensor], log_probs: Float[Tensor, "answer vocabulary"], gradient: bool
) -> tuple[Float[Tensor, ""], Float[Tensor, "answer vocabulary"]]:
    """An objective's value and, with `gradient`, its gradient in the logits."""
    logits = log_probs.clone().requires_grad_(gradient)
    with torch.set_grad_enabled(gradient):
        value = objective(logits.log_softmax(-1))
    return value.detach(), torch.autograd.grad(value, logits)[0] if gradient else logits


def _groups(model: Model, branches: list[Branch]) -> Iterator[list[Branch]]:
    total = sum(len(branch.variant.prompt.answer) for branch in branches)
    even = total / max(1, -(-total // logit_rows(model)))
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
