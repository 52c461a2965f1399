"""ROME and MEMIT: write each subject's target into whole layers (Meng et al. 2022, 2023).

ROME is the case of one layer and no caution.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.editing.lessons import Lesson
from ffnmem.editing.moments import Ordinary
from ffnmem.editing.solving import site_means, solve
from ffnmem.editing.targets import find_shifts
from ffnmem.editing.weights import Update, updated
from ffnmem.model.engine import run
from ffnmem.model.model import Model
from ffnmem.model.prompts import Passage
from ffnmem.model.variants import Change, Read, Variant

_MOST_LAYERS = 5


@dataclass(frozen=True)
class Plan:
    """`clamp` bounds a shift, in multiples of the FFN's output. `caution` is λ per neuron of a layer."""

    layers: Sequence[int]
    clamp: float
    caution: float
    steps: int


def default_layers(model: Model, *, several: bool) -> list[int]:
    """The layer a third of the way up and, for `several`, those from a fifth of the way up to it."""
    top = model.n_layers // 3
    bottom = max(min(round(model.n_layers / 5), top - 1), top - _MOST_LAYERS + 1, 0)
    return list(range(bottom if several else top, top + 1))


def write_layers(
    ordinary: Ordinary, groups: Sequence[Sequence[Lesson]], plan: Plan
) -> Iterator[dict[int, Update]]:
    """Each group's updates. From the lowest layer up, each layer takes its share of what is still missing.

    The targets of all the groups are found together, which is quicker than one by one.
    """
    model, layers = ordinary.model, plan.layers
    roots = ordinary.roots(layers)
    find = partial(find_shifts, model, clamp=plan.clamp, steps=plan.steps)
    # Where a norm follows the FFN, one layer's shift says little about another's, so each finds its own.
    carries = len(layers) > 1 and _adds_to_stream(model, groups[0][0].prompts[0], layers[-1])
    found = iter(find([lesson for group in groups for lesson in group], layers[-1 if carries else 0]))

    for lessons in groups:
        missing = torch.cat([next(found) for _ in lessons])
        goal = site_means(model, lessons, "residual", layers[-1]) + missing if carries else None
        updates: dict[int, Update] = {}
        with ExitStack() as stack:
            for done, (layer, root) in enumerate(zip(layers, roots, strict=True)):
                if done:
                    stack.enter_context(updated(model, {layers[done - 1]: updates[layers[done - 1]]}))
                    missing = (
                        _missing(model, lessons, goal, layers[-1])
                        if carries
                        else torch.cat(find(lessons, layer))
                    )
                keys = site_means(model, lessons, "neurons", layer)
                directions = solve(keys, root, plan.caution * model.n_neurons)
                updates[layer] = Update(
                    torch.arange(model.n_neurons), directions, missing / (len(layers) - done)
                )
        yield updates


def _missing(
    model: Model, lessons: Sequence[Lesson], goal: Tensor, layer: int
) -> Float[Tensor, "site model"]:
    return goal - site_means(model, lessons, "residual", layer)


def _adds_to_stream(model: Model, prompt: Passage, layer: int) -> bool:
    """Whether a shift of the FFN's output reaches the residual stream as it is."""
    last = [len(prompt) - 1]
    read = [Read("residual", layer, last)]
    state = run(model, [Variant(prompt, reads=read)])[0].values[0]
    doubled = run(model, [Variant(prompt, [Change("ffn", layer, last, shift=state)], read)])[0].values[0]
    return bool((doubled - 2 * state).norm() < 0.05 * state.norm())
