"""ROME and MEMIT: write each subject's target into whole layers (Meng et al. 2022, 2023).

With one layer and no regularisation, this is ROME. Unlike MEMIT's authors, who find one shift and share it
out, we optimise every layer's shift at once. Keys and targets then depend on the unedited model alone, so
each layer is one least-squares problem, which later edits can extend.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.edits import Update, takes
from ffnmem.editing.keys import Reading, context_readings, read_keys, spared_readings
from ffnmem.editing.least_squares import extended, solve
from ffnmem.editing.lookalikes import Lookalikes, is_mostly_ending
from ffnmem.editing.neighbors import Neighbors
from ffnmem.editing.targets import find_shifts
from ffnmem.editing.training_prompts import Lesson, write_positions
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt
from ffnmem.model.screening import Screen

_MOST_LAYERS = 6
# A layer can't fit more independent keys than it has neurons. The numbers of spared keys and of context keys
# are each limited to this share of the number of neurons.
_ROOM = 1 / 4
# Preserving a long name's look-alikes makes its rank-one term disturb other text about ten times as much. In
# an edit of more than this many facts, look-alikes are therefore preserved only where `is_mostly_ending` is
# true.
FEW_FACTS = 5
# A subject whose edit doesn't take is tried once more, with a clamp that is this many times as long.
RETRY = 2


@dataclass(frozen=True)
class Plan:
    """Where to write, and the settings that `edit` describes."""

    layers: Sequence[int]
    clamp: float
    caution: float
    steps: int
    lookalikes: int


@dataclass(frozen=True)
class Task:
    """What is needed to compute one edit.

    `lessons` are to be taught, `neighbors` are to be preserved, and `earlier` holds the updates to extend.
    `held` has a prompt for each rewrite, earlier or new, that the finished edit will contain.
    """

    lessons: Sequence[Lesson]
    neighbors: Neighbors
    earlier: Mapping[int, Update]
    held: Sequence[Prompt]


@dataclass(frozen=True)
class _Term:
    """Keys, one for each mention of the subject, that are to get the same shift."""

    keys: Float[Tensor, "layer mention neuron"]
    shifts: Float[Tensor, "layer model"]


def default_layers(model: Model, *, several: bool) -> list[int]:
    """The layer at a third of the depth or, with `several`, a range of up to 6 layers that ends there.

    The range starts at about a ninth of the depth, or later if it would be too long. For a masked model these
    depths are halved, because higher up the context has mixed the keys of different subjects.
    """
    top = model.n_layers // (6 if model.masked else 3)
    bottom = max(min(round(top / 3), top - 1), top - _MOST_LAYERS + 1, 0)
    return list(range(bottom if several else top, top + 1))


def write_layers(
    ordinary: Ordinary, tasks: Sequence[Task], plan: Plan
) -> Iterator[tuple[dict[int, Update], list[str]]]:
    """Each task's updates, and the subject of each new rank-one term. All targets are found together."""
    model, screen, lookalikes = ordinary.model, Screen(ordinary.model), Lookalikes(ordinary.model)
    every = [lesson for task in tasks for lesson in task.lessons]
    found = iter(find_shifts(screen, every, plan.layers, clamp=plan.clamp, steps=plan.steps))
    room = int(_ROOM * model.n_neurons)
    for task in tasks:
        bare = [prompt for lesson in task.lessons for prompt in lesson.bare]
        context = context_readings(model, [*bare, *reversed(task.held)], room)
        with screen.ranking():
            others = [
                _stacked(model, read_keys(model, readings, plan.layers), plan)
                for readings in (_spared(task, lookalikes, plan.lookalikes, room), context)
            ]
        terms = _terms(screen, task.lessons, [next(found) for _ in task.lessons], plan, missed=())
        updates = _solved(ordinary, task.earlier, terms, *others, plan=plan)
        missed = [p for p, took in zip(bare, takes(model, bare, updates), strict=True) if not took]
        if again := [lesson for lesson in task.lessons if not set(missed).isdisjoint(lesson.bare)]:
            shifts = find_shifts(screen, again, plan.layers, clamp=RETRY * plan.clamp, steps=plan.steps)
            terms |= _terms(screen, again, shifts, plan, missed=missed)
            updates = _solved(ordinary, task.earlier, terms, *others, plan=plan)
        yield updates, [one.subject for one, own in terms.items() for term in own for _ in term.keys[0]]


def _terms(
    screen: Screen, lessons: Sequence[Lesson], shifts: Sequence[Tensor], plan: Plan, missed: Sequence[Prompt]
) -> dict[Lesson, list[_Term]]:
    """The keys and targets to solve for: the mean key of each of a lesson's sites, with that site's shift.

    A prompt in `missed`, on which a first attempt failed, also adds its own key with the same shift. A prompt
    is tokenised and processed differently with and without a prefix, so the mean key can be a poor match for
    the very prompt that the user gave.
    """
    sites = [
        (one, *pair)
        for one, own in zip(lessons, shifts, strict=True)
        for pair in zip(one.sites, own, strict=True)
    ]
    readings = [
        Reading(prompt, write_positions(prompt), shift) for _, site, shift in sites for prompt in site
    ]
    with screen.ranking():
        found = read_keys(screen.model, readings, plan.layers)
    keys = {reading.prompt: own for reading, own in zip(readings, found, strict=True)}
    terms: dict[Lesson, list[_Term]] = {lesson: [] for lesson in lessons}
    for lesson, site, shift in sites:
        terms[lesson].append(_Term(_mean_key(keys, site, lesson.bare), shift))
        terms[lesson] += [_Term(keys[prompt], shift) for prompt in site if prompt in missed and len(site) > 1]
    return terms


def _spared(task: Task, lookalikes: Lookalikes, count: int, room: int) -> list[Reading]:
    each, few = max(room // len(task.lessons), 1), len(task.held) <= FEW_FACTS
    readings = []
    for lesson in task.lessons:
        made_up = lookalikes.of(lesson.bare[0], count) if few or is_mostly_ending(lesson.bare[0]) else []
        readings += spared_readings(task.neighbors, lesson, made_up, each)
    return readings


def _mean_key(
    keys: Mapping[Prompt, Tensor], site: Sequence[Prompt], bare: Sequence[Prompt]
) -> Float[Tensor, "layer mention neuron"]:
    """The prompts as they were given weigh half as much as all those with a prefix."""
    groups = ([keys[prompt] for prompt in site if (prompt in bare) == own] for own in (True, False, False))
    return torch.stack([torch.stack(group).mean(0) for group in groups if group]).mean(0)


def _stacked(model: Model, keys: list[Tensor], plan: Plan) -> Float[Tensor, "layer key neuron"]:
    return torch.cat([torch.zeros(len(plan.layers), 0, model.n_neurons), *keys], dim=1)


def _solved(
    ordinary: Ordinary,
    earlier: Mapping[int, Update],
    by_lesson: Mapping[Lesson, Sequence[_Term]],
    spared: Float[Tensor, "layer spared neuron"],
    context: Float[Tensor, "layer context neuron"],
    *,
    plan: Plan,
) -> dict[int, Update]:
    terms = [term for own in by_lesson.values() for term in own]
    keys = torch.cat([term.keys for term in terms], dim=1)
    targets = torch.cat([term.shifts[:, None].expand(-1, term.keys.shape[1], -1) for term in terms], dim=1)
    updates = {}
    for n, (layer, root) in enumerate(zip(plan.layers, ordinary.roots(plan.layers), strict=True)):
        before = earlier.get(layer)
        directions = solve(
            keys[n],
            root,
            caution=plan.caution,
            earlier=None if before is None else before.activations,
            spared=spared[n],
            context=context[n],
        )
        updates[layer] = extended(before, keys[n], directions, targets[n])
    return updates
