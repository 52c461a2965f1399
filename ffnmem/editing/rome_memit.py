"""ROME and MEMIT: write each subject's target into whole layers (Meng et al. 2022, 2023).

ROME is the case of one layer and no caution.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.edits import Update, takes, updated
from ffnmem.editing.least_squares import mean_states, solve
from ffnmem.editing.lookalikes import lookalikes
from ffnmem.editing.targets import find_shifts
from ffnmem.editing.training_prompts import Lesson
from ffnmem.engine.batches import run
from ffnmem.engine.variants import Change, Read, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt

_MOST_LAYERS = 5


@dataclass(frozen=True)
class Plan:
    """Where to write, and the settings that `edit` describes."""

    layers: Sequence[int]
    clamp: float
    caution: float
    steps: int
    lookalikes: int


def default_layers(model: Model, *, several: bool) -> list[int]:
    """The layer a third of the way up and, for `several`, the upper 40% of those up to it.

    A masked model gets a sixth: further up, its context has mixed the keys of different subjects.
    """
    top = model.n_layers // (6 if model.masked else 3)
    bottom = max(min(round(0.6 * top), top - 1), top - _MOST_LAYERS + 1, 0)
    return list(range(bottom if several else top, top + 1))


def write_layers(
    ordinary: Ordinary, groups: Sequence[Sequence[Lesson]], plan: Plan
) -> Iterator[dict[int, Update]]:
    """Each group's updates. The targets of all the groups are found together, which is quicker."""
    model, layers = ordinary.model, plan.layers
    # Where a norm follows the FFN, one layer's shift says little about another's, so each finds its own.
    carries = len(layers) > 1 and _adds_to_stream(model, groups[0][0].prompts[0], layers[-1])
    every = [lesson for group in groups for lesson in group]
    found = iter(find_shifts(model, every, layers[-1 if carries else 0], clamp=plan.clamp, steps=plan.steps))
    for lessons in groups:
        sites = [site for lesson in lessons for site in lesson.sites]
        shifts = torch.cat([next(found) for _ in lessons])
        updates = _spread(ordinary, lessons, sites, shifts, plan, carries)
        # A prompt that opens its text is tokenised and read unlike one after a prefix, so the mean key can
        # miss the very prompt that was asked for. That prompt then gets the same shift under its own key.
        if len(layers) == 1 and (rows := _missed(model, sites, updates)):
            sites += [sites[row][:1] for row in rows]
            updates = _spread(ordinary, lessons, sites, torch.cat([shifts, shifts[rows]]), plan, carries)
        yield updates


def _missed(model: Model, sites: list[list[Prompt]], updates: dict[int, Update]) -> list[int]:
    """The sites of several prompts whose first doesn't give its answer."""
    taken = takes(model, [site[0] for site in sites], updates)
    return [row for row, site in enumerate(sites) if len(site) > 1 and not taken[row]]


def _spread(
    ordinary: Ordinary,
    lessons: Sequence[Lesson],
    sites: list[list[Prompt]],
    missing: Float[Tensor, "site model"],
    plan: Plan,
    carries: bool,
) -> dict[int, Update]:
    """From the lowest layer up, each layer takes an equal share of the shift that is still missing."""
    model, layers = ordinary.model, plan.layers
    # A layer can't keep more keys apart than it has neurons.
    each = min(plan.lookalikes, model.n_neurons // (2 * len(sites)))
    others = [[prompt] for site in sites for prompt in lookalikes(model, site, each)]
    if carries:
        goal = mean_states(model, sites, "residual", layers[-1]) + missing
    updates: dict[int, Update] = {}
    with ExitStack() as stack:
        for done, (layer, root) in enumerate(zip(layers, ordinary.roots(layers), strict=True)):
            if done and carries:
                missing = goal - mean_states(model, sites, "residual", layers[-1])
            elif done:
                missing = torch.cat(find_shifts(model, lessons, layer, clamp=plan.clamp, steps=plan.steps))
            keys, spared = mean_states(model, sites + others, "neurons", layer).split(
                [len(sites), len(others)]
            )
            directions = solve(keys, root, caution=plan.caution, spared=spared)
            updates[layer] = Update(torch.arange(model.n_neurons), directions, missing / (len(layers) - done))
            if layer != layers[-1]:
                stack.enter_context(updated(model, {layer: updates[layer]}))
    return updates


def _adds_to_stream(model: Model, prompt: Passage, layer: int) -> bool:
    """Whether a shift of the FFN's output reaches the residual stream as it is."""
    last = [len(prompt) - 1]
    read = [Read("residual", layer, last)]
    state = run(model, [Variant(prompt, reads=read)])[0].values[0]
    doubled = run(model, [Variant(prompt, [Change("ffn", layer, last, shift=state)], read)])[0].values[0]
    return bool((doubled - 2 * state).norm() < 0.05 * state.norm())
