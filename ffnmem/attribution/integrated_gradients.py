"""Integrated gradients, one layer at a time (Dai et al. 2022)."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.attribution.gradient import slopes
from ffnmem.attribution.quadrature import Integral, Point, integrate
from ffnmem.attribution.scores import Request, Scores
from ffnmem.engine.batches import Batch
from ffnmem.engine.memory import room_for
from ffnmem.engine.variants import Change, Outcome, Read, Variant
from ffnmem.model.prompts import Prompt
from ffnmem.units import count

# A probability's relative rounding error, in units of the dtype's epsilon, and at most.
_NOISE, _MOST_NOISE = 128, 0.05
_MOST_VARIANTS = 2048

Step = tuple[Prompt, int, float]


def integrated_gradients(batch: Batch[Prompt], request: Request) -> list[Scores]:
    """a · ∫ ∂p/∂a dα, in units of probability, as one layer's activations are multiplied by α from 0 to 1.

    `steps=n` is the paper's sum over α = 0, 1/n, …, (n − 1)/n. Otherwise the points are chosen adaptively.
    A layer's `gap` is p(1) − p(0) less the sum of all its scores, which the exact integral makes zero.
    With a rival answer the margin takes the place of p.
    """
    clean = slopes(batch, request, gradient=request.steps is None, keep=True)
    if request.steps is None:
        integrals = _adaptive(batch, request, clean)
    else:
        integrals = list(_left_sums(batch, request, request.steps))
    scores = []
    for outcome, (integral, at_zero) in zip(clean, integrals, strict=True):
        gap = _level(outcome) - at_zero - integral.sum((1, 2))
        columns = {"gap": torch.from_numpy(gap)[:, None, None]}
        scores.append(Scores(torch.stack(outcome.values), torch.from_numpy(integral), columns))
    return scores


def _left_sums(batch: Batch[Prompt], request: Request, steps: int) -> Iterator[Integral]:
    """Each prompt's integrals, and its probability with each layer zeroed."""
    model = batch.model
    path = [(layer, step / steps) for layer in range(model.n_layers) for step in range(steps)]
    points = _points(batch, request, [(prompt, *step) for prompt in batch.prompts for step in path])
    for prompt in batch.prompts:
        integral = np.zeros((model.n_layers, len(request.places(prompt)), count(model, request.kind)))
        at_zero = np.zeros(model.n_layers)
        for (layer, scale), point in zip(path, points, strict=False):
            integral[layer] += point.slopes / steps
            if scale == 0:
                at_zero[layer] = point.prob
        yield integral, at_zero


def _adaptive(batch: Batch[Prompt], request: Request, clean: Sequence[Outcome]) -> list[Integral]:
    """All the prompts refine in step, so that each round is one batch."""
    noise = min(_NOISE * torch.finfo(batch.model.arithmetic).eps, _MOST_NOISE)
    rules, products = {}, _on_cpu(request, [own for outcome in clean for own in outcome.products])
    for prompt, outcome in zip(batch.prompts, clean, strict=True):
        ends = [_point(1.0, outcome, own) for own in islice(products, len(outcome.values))]
        rules[prompt] = integrate(ends, request.tolerance, noise)
    asked = {prompt: next(rule) for prompt, rule in rules.items()}
    done = {}
    while asked:
        points = _points(batch, request, [(prompt, *step) for prompt, own in asked.items() for step in own])
        for prompt, own in list(asked.items()):
            try:
                asked[prompt] = rules[prompt].send(list(islice(points, len(own))))
            except StopIteration as stop:
                done[prompt] = stop.value
                del asked[prompt]
    return [done[prompt] for prompt in batch.prompts]


def _points(batch: Batch[Prompt], request: Request, steps: Sequence[Step]) -> Iterator[Point]:
    model = batch.model
    at = {prompt: prompt.positions(request.at) for prompt in batch.prompts}
    most = min(_MOST_VARIANTS, room_for(model, 8 * model.n_neurons * max(map(len, at.values()))))
    for start in range(0, len(steps), most):
        some = steps[start : start + most]
        variants = [
            Variant(p, [Change(request.site, layer, at[p], scale=scale)], [Read(request.site, layer, at[p])])
            for p, layer, scale in some
        ]
        outcomes = batch.run(variants, gradient=True)
        products = _on_cpu(request, [outcome.products[0] for outcome in outcomes])
        yield from map(_point, (scale for *_, scale in some), outcomes, products)


def _on_cpu(
    request: Request, products: Sequence[Float[Tensor, "position neuron"]]
) -> Iterator[Float[Tensor, "place neuron"]]:
    pooled = [request.pooled(own) for own in products]
    return iter(torch.cat(pooled).cpu().split([len(own) for own in pooled]))


def _point(scale: float, outcome: Outcome, products: Float[Tensor, "place neuron"]) -> Point:
    """In float64, because a long answer's probability can be too small for float32."""
    factor = outcome.prob if outcome.margin is None else 1.0
    return Point(scale, _level(outcome), factor * products.double().numpy())


def _level(outcome: Outcome) -> float:
    return outcome.prob if outcome.margin is None else outcome.margin
