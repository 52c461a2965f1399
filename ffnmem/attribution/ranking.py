"""Rank a prompt's neurons by an attribution method."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

import numpy as np
import pandas as pd
import torch

from ffnmem.attribution.ablation import ablation
from ffnmem.attribution.activation import activation
from ffnmem.attribution.direct import direct
from ffnmem.attribution.gradient import gradient
from ffnmem.attribution.integrated_gradients import integrated_gradients
from ffnmem.attribution.logprob_increase import logprob_increase
from ffnmem.attribution.relp import relp
from ffnmem.attribution.scores import Request, Scores
from ffnmem.attribution.verified import verified
from ffnmem.engine.batches import Batch, batches, in_batching_order
from ffnmem.engine.results import prompt_table
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.model.language_model import Model, checked
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.units import Kind, Neurons, Units, count, for_facts, unit_columns
from ffnmem.validation import check_choice, check_result

METHODS: dict[str, Callable[[Batch[Prompt], Request], list[Scores]]] = {
    "verified": verified,
    "ablation": ablation,
    "activation": activation,
    "gradient": gradient,
    "integrated_gradients": integrated_gradients,
    "relp": relp,
    "direct": direct,
    "logprob_increase": logprob_increase,
}


@splits()
@isolated
def attribute(
    model: Model,
    facts: Facts,
    *,
    method: str = "verified",
    at: At = "answer",
    top_k: int | None = 100,
    steps: int | None = None,
    tolerance: float | None = None,
    by_position: bool = False,
    neurons: Neurons | None = None,
    unit: Kind = "neuron",
) -> pd.DataFrame:
    """Each prompt's `top_k` neurons, or with `unit="head"` its heads, best first; None gives them all.

    A positive `score` supports the answer; each method's function gives its units. Over several positions
    a neuron has one score and its mean activation, unless `by_position` keeps the positions apart.
    Given `neurons`, only those are ranked, and the costly methods measure no others. For a fact with a
    rival answer, scores are of the margin log p(answer) − log p(rival).
    """
    check_choice("method", method, METHODS)
    check_choice("unit", unit, get_args(Kind))
    facts, every = as_facts(facts), checked(model).n_layers * count(model, unit)
    units = None if neurons is None else Units.parse(neurons).checked(model, unit)
    heads = model.n_heads if unit == "head" else None
    request = Request(as_place(at), top_k, by_position, steps, tolerance, units, heads)
    request.check(method)
    if units is None and top_k is None:  # before the slow work of tokenising
        check_result(len(facts) * every)
    prompts = encode(model, facts)
    scored = np.array([len(request.places(p)) * (len(units.of(p.fact)) if units else every) for p in prompts])
    check_result(int((scored if top_k is None else np.minimum(scored, top_k)).sum()))

    best = {p: _best(model, p, s, request) for p, s in score_prompts(model, prompts, method, request)}
    columns = {name: np.concatenate([best[prompt][name] for prompt in prompts]) for name in best[prompts[0]]}
    return for_facts(prompt_table(prompts, [len(best[p]["score"]) for p in prompts], **columns), facts)


@splits()
@isolated
def activations(model: Model, facts: Facts, *, at: At = "answer", top_k: int | None = 100) -> pd.DataFrame:
    """Each prompt's `top_k` highest activations over the positions `at`; `top_k=None` gives them all."""
    return attribute(model, facts, method="activation", at=at, top_k=top_k, by_position=True).drop(
        columns="score"
    )


def score_prompts(
    model: Model, prompts: Sequence[Prompt], method: str, request: Request
) -> Iterator[tuple[Prompt, Scores]]:
    """Each prompt with its scores, in the order in which they are batched."""
    ordered = in_batching_order(model, prompts)
    for batch in batches(model, ordered, "Scoring neurons", read=lambda prompt: prompt.positions(request.at)):
        yield from zip(batch.prompts, METHODS[method](batch, request), strict=True)


def _best(model: Model, prompt: Prompt, scores: Scores, request: Request) -> dict[str, np.ndarray]:
    flat = scores.score.where(request.wanted(model, prompt).to(scores.score.device), torch.nan).flatten()
    available = int((~flat.isnan()).sum())
    chosen = flat.nan_to_num(nan=-torch.inf).topk(min(request.top_k or available, available)).indices
    index = np.unravel_index(chosen.cpu().numpy(), scores.score.shape)
    layer, place, neuron = index
    columns: dict[str, np.ndarray] = {}
    if request.by_position:
        columns["position"] = np.array(prompt.positions(request.at))[place]
        columns["token"] = np.array(prompt.tokens, dtype=object)[columns["position"]]
    activation = request.activations(scores.activation)
    activation = activation if request.by_position else activation.mean(1, keepdim=True)
    tensors = {"activation": activation, "score": scores.score, **scores.columns}
    numbers = {
        name: t.expand_as(scores.score).cpu().numpy()[index].astype(float) for name, t in tensors.items()
    }
    return {**columns, **unit_columns(model, request.kind, np.column_stack([layer, neuron])), **numbers}
