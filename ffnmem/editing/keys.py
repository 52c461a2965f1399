"""Read keys: the neurons' activations at the positions that an edit must change or must preserve.

As in ROME, a key here is the whole vector of a layer's activations at one position, and not a neuron's input
weights. Spared keys come from other subjects, and context keys from the other tokens of the edited prompts.
An edit should leave the layer's output unchanged for both kinds.
"""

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
    """A request for the keys at some `positions` of a prompt.

    If `shifts` is given, its rows are added to the edited layers' FFN outputs at those positions during the
    pass.
    """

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
    """At most `most` readings for spared keys: the lesson's prompts with other subjects filled in.

    Each subject from the controls is put in the edited wording and in one other wording. The look-alike
    subjects alternate between the edited wording and other wordings.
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
    """Readings for up to `most` context keys, at the prompts' positions where the edit doesn't write.

    Prompts about other subjects contain the same words, so the edit must not change these positions.
    """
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
