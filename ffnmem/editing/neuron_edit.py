"""Change only the values of chosen neurons: by optimising them, or by Dai et al.'s embedding swap."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import normalize

from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.edits import Update, by_layer, updated
from ffnmem.editing.least_squares import solve
from ffnmem.editing.targets import descend, lesson_groups, losses
from ffnmem.editing.training_prompts import Lesson, write_at
from ffnmem.engine.batches import run
from ffnmem.engine.variants import Read, Variant
from ffnmem.facts.fact import Fact
from ffnmem.facts.rewrite import Rewrite
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, first_prompt

Located = Mapping[str, Int[ndarray, "neuron 2"]]

_SWAP_IN, _SWAP_OUT = 8.0, 1.0


def optimise_values(
    ordinary: Ordinary, lessons: Sequence[Lesson], located: Located, *, clamp: float, steps: int
) -> dict[int, Update]:
    """Descend the loss in the neurons' values themselves, which act at every position.

    The gradient in a value is the sum over positions of its activation × the gradient in the FFN's output.
    """
    model = ordinary.model
    chosen = by_layer(model, _pairs(lessons, located))
    radius = torch.zeros(model.n_layers, model.n_neurons)
    for lesson in lessons:
        pairs = torch.from_numpy(_pairs([lesson], located))
        radius[pairs[:, 0], pairs[:, 1]] += clamp * _reach(ordinary, lesson, pairs)

    # Every variant reads each chosen layer from its first position on, so it takes from a batch's unchanged
    # passes only the input of the lowest, which these weights don't affect.
    found = (losses(model, own) for own in lesson_groups(model, lessons))
    work = [(batch, [term for site in sites for term in site.terms()]) for batch, sites in found]
    if len(work) == 1:
        work[0][0].keep_trunk()

    def updates(rows: Tensor) -> dict[int, Update]:
        parts = rows.split([len(neurons) for neurons in chosen.values()])
        return {layer: Update.of_rows(chosen[layer], part) for layer, part in zip(chosen, parts, strict=True)}

    def reads(prompt: Prompt) -> list[Read]:
        return [Read(site, layer, range(len(prompt))) for layer in chosen for site in ("neurons", "ffn")]

    def slopes(rows: Tensor, _live: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = 0.0, torch.zeros_like(rows)
        with updated(model, updates(rows)):
            for batch, own in work:
                outcomes = batch.run([term.variant((), reads(term.prompt)) for term in own], gradient=True)
                for term, outcome in zip(own, outcomes, strict=True):
                    layers = zip(chosen.values(), outcome.values[::2], outcome.gradients[1::2], strict=True)
                    parts = [activations[:, neurons].T @ slope for neurons, activations, slope in layers]
                    gradient += term.weight * torch.cat(parts).cpu()
                    loss += term.loss(outcome)
        return torch.tensor([loss]), gradient

    radii = torch.cat([radius[layer, neurons] for layer, neurons in chosen.items()])
    return updates(descend(slopes, radii, torch.zeros(len(radii), dtype=torch.long), model.d_model, steps))


def _pairs(lessons: Sequence[Lesson], located: Located) -> Int[ndarray, "neuron 2"]:
    return np.unique(np.concatenate([located[r.fact.id] for own in lessons for r in own.rewrites]), axis=0)


def _reach(ordinary: Ordinary, lesson: Lesson, pairs: Int[Tensor, "neuron 2"]) -> Float[Tensor, " neuron"]:
    """The norm of each value's change in the cheapest update that shifts the FFN's output by its own norm.

    These norms scale the clamp for each neuron. The update is solved for a key made of each neuron's largest
    activation from the subject onwards. Neurons that fire on ordinary text change least.
    """
    model, layers = ordinary.model, pairs[:, 0].unique().tolist()

    def reads(prompt: Prompt) -> list[Read]:
        first = (
            min(max(prompt.subject[0], 1), write_at(prompt)) if prompt.subject else min(1, len(prompt) - 1)
        )
        return [
            Read(site, layer, range(first, len(prompt))) for site in ("neurons", "ffn") for layer in layers
        ]

    outcomes = run(model, [Variant(prompt, reads=reads(prompt)) for prompt in lesson.prompts])
    peaks = torch.stack([torch.stack(o.values[: len(layers)]).abs().amax(1) for o in outcomes]).mean(0).cpu()
    length = torch.stack([x.norm(dim=1).max() for o in outcomes for x in o.values[len(layers) :]]).median()
    key = peaks[torch.searchsorted(torch.tensor(layers), pairs[:, 0].contiguous()), pairs[:, 1]]
    squares = torch.stack(ordinary.mean_squares)[pairs[:, 0], pairs[:, 1]]
    return length.cpu() * solve(key[None], squares.sqrt().diag())[:, 0]


def swap_embeddings(model: Model, rewrites: Sequence[Rewrite], located: Located) -> dict[int, Update]:
    """Add |v| (8 e_new/|e_new| − e_old/|e_old|) to each value v (Dai et al. 2022).

    e is the mean over an answer's tokens of their output embeddings, which BERT and GPT-2 tie to the input.
    """
    table = model.network.hf.get_output_embeddings().weight.detach()
    if table.shape[1] != model.d_model:
        raise ValueError(
            f"{model.name}'s word embeddings and values differ in length, so they can't be swapped."
        )

    def direction(fact: Fact) -> Tensor:
        return normalize(table[list(first_prompt(model, fact).targets)].float().mean(0), dim=0)

    changes: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for rewrite in rewrites:
        old = 0.0 if rewrite.insertion else direction(rewrite.fact)
        swap = _SWAP_IN * direction(rewrite.new_fact) - _SWAP_OUT * old
        for layer, neurons in by_layer(model, located[rewrite.fact.id]).items():
            lengths = torch.zeros(model.n_neurons)
            lengths[neurons] = model.values(layer)[neurons].float().norm(dim=1).cpu()
            changes.setdefault(layer, []).append((lengths, swap.cpu()))
    updates = {}
    for layer, own in changes.items():
        lengths, swaps = map(torch.stack, zip(*own, strict=True))
        neurons = lengths.any(0).nonzero().flatten()
        updates[layer] = Update(neurons, lengths.T[neurons], swaps)
    return updates
