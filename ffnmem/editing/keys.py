"""Keys: the neurons' activations where an edit writes, and where it must not."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, zip_longest

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.editing.neighbors import Neighbors
from ffnmem.editing.training_prompts import Lesson, write_positions
from ffnmem.engine.batches import scan
from ffnmem.engine.variants import Change
from ffnmem.interventions.base import Fixed, applied
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt, encode_fact


@dataclass(frozen=True, eq=False)
class Reading:
    """Some `positions` of a prompt, while each layer's FFN output has its shift there."""

    prompt: Prompt
    positions: Sequence[int]
    shifts: Float[Tensor, "layer model"] | None = None


def shifting(
    positions: Sequence[int], layers: Sequence[int], shifts: Float[Tensor, "layer model"]
) -> list[Change]:
    return [Change("ffn", layer, positions, shift=shift) for layer, shift in zip(layers, shifts, strict=True)]


def read_keys(
    model: Model, readings: Sequence[Reading], layers: Sequence[int]
) -> list[Float[Tensor, "layer position neuron"]]:
    """Each reading's activations, from one pass that ends at the last layer and the last position read."""
    found = [torch.zeros(len(layers), len(reading.positions), model.n_neurons) for reading in readings]
    numbers: dict[Passage, int] = {}
    changes: dict[Passage, list[Change]] = {}
    for number, reading in enumerate(readings):
        prompt = reading.prompt
        end = len(prompt) if model.masked else max(reading.positions) + 1
        numbers[cut := replace(prompt, ids=prompt.ids[:end], answer=(), targets=())] = number
        changes[cut] = [] if reading.shifts is None else shifting(reading.positions, layers, reading.shifts)

    def keep(prompts: Sequence[Passage], layer: int, activations: Tensor) -> None:
        for number, row in zip(map(numbers.__getitem__, prompts), activations, strict=True):
            found[number][layers.index(layer)] = row[list(readings[number].positions)]

    with applied(model, Fixed(changes)):
        scan(model, sorted(numbers, key=len), keep, layers=layers)
    return found


def spared_readings(
    neighbors: Neighbors, lesson: Lesson, lookalikes: Sequence[str], most: int
) -> list[Reading]:
    """At most `most` of the lesson's prompts, asked of the controls' subjects and of the look-alikes.

    A control is asked in the edited wording and in another. The look-alikes alternate between the two.
    """
    bare = lesson.prompts[0]
    fact, model = bare.alone, neighbors.model
    wordings = [prompt.alone for prompt in lesson.prompts[1:]]
    wordings += [replace(fact, prompt=wording) for wording in neighbors.wordings(lesson.rewrites[0].fact)]
    names = neighbors.subjects(lesson.rewrites[0].fact)
    made_up = [name for name in lookalikes if name not in neighbors.edited]
    real = [*((name, fact) for name in names), *zip(names, cycle(reversed(wordings)))]
    invented = zip(made_up, cycle(one for other in wordings for one in (fact, other)))
    turns = [turn for pair in zip_longest(real, invented) for turn in pair if turn]
    readings = []
    for name, wording in turns[:most]:
        with suppress(ValueError):  # The model can't read this name, or it makes the prompt too long.
            prompts = encode_fact(model, wording.with_answer(fact.answer).with_subject(name))
            readings += [Reading(prompt, write_positions(prompt)) for prompt in prompts]
    return readings


def context_readings(model: Model, prompts: Sequence[Prompt], most: int) -> list[Reading]:
    """The prompts' other positions, up to `most` in all. Other subjects' prompts share those words."""
    readings = []
    seen: set[object] = set()
    for prompt in prompts:
        end = len(prompt) if model.masked else prompt.answer[0] + 1
        others = sorted({*range(1, end)} - {*write_positions(prompt)})
        # In a causal model, prompts that start alike have the same keys there.
        states = {(prompt.ids if model.masked else prompt.ids[: at + 1], at): at for at in others}
        if positions := [at for state, at in states.items() if state not in seen][: max(most - len(seen), 0)]:
            readings.append(Reading(prompt, positions))
        seen.update(states)
    return readings
