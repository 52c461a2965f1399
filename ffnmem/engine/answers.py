"""The vocabulary head, run only where answers are predicted."""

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
    slopes, done = torch.zeros_like(hidden), 0
    for group in _groups(model, [branch for branch in branches if branch.variant.prompt.answer]):
        targets = torch.tensor([[t] for b in group for t in b.variant.prompt.targets], device=hidden.device)
        part = slice(done, done := done + len(targets))
        states = hidden[part].detach().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient):
            logits = model.network.head(states)
            edge = get_gradient_edge(logits) if gradient else None
        log_probs = logits.detach().float()
        torch.log_softmax(log_probs, -1, out=log_probs)
        chosen = log_probs.gather(1, targets)
        if chosen.isnan().any():
            raise ValueError(
                f"{model.name} gave NaN: a weight or an intervention is too large or not finite."
            )

        logprob = chosen.flatten().tolist()
        if ranks:
            best = log_probs.max(1).indices
            # Tokens can tie, and only the one that is predicted has rank 1.
            ahead = (log_probs > chosen).sum(1, dtype=torch.int32).maximum(best != targets[:, 0])
            rank, top = (ahead + 1).tolist(), best.tolist()
        end, own_slopes = 0, []
        for branch in group:
            own, outcome = slice(end, end := end + len(branch.variant.prompt.answer)), branch.outcome
            outcome.logprob = sum(logprob[own])
            if ranks:
                outcome.rank, outcome.prediction = max(rank[own]), tuple(top[own])
            if distribution:
                outcome.log_probs = log_probs[own].clone()
            if branch.variant.objective is not None:
                outcome.objective, slope = _objective(
                    partial(branch.variant.objective, branch.variant.prompt), log_probs[own], gradient
                )
                own_slopes.append((own, slope))
        if edge:
            in_logits = log_probs.exp_().neg_().scatter_add_(1, targets, torch.ones_like(chosen))
            for own, slope in own_slopes:
                in_logits[own] = slope
            slopes[part] = torch.autograd.grad([edge], states, [in_logits.to(logits.dtype)])[0]
    return slopes


def _objective(
    objective: Callable[[Tensor], Tensor], log_probs: Float[Tensor, "answer vocabulary"], gradient: bool
) -> tuple[float, Float[Tensor, "answer vocabulary"]]:
    """An objective's value and, with `gradient`, its gradient in the logits."""
    logits = log_probs.clone().requires_grad_(gradient)
    with torch.set_grad_enabled(gradient):
        value = objective(logits.log_softmax(-1))
    return value.item(), torch.autograd.grad(value, logits)[0] if gradient else logits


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
