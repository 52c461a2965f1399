"""Attention knock-out (Geva et al. 2023), and what it does to a fact's neurons."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from numpy import ndarray

from ffnmem.engine.batches import Batch, batches
from ffnmem.engine.neurons import Neurons, change_neurons, pairs_by_fact
from ffnmem.engine.reading import every_layer
from ffnmem.engine.variants import Cut, Outcome, Variant
from ffnmem.facts.fact import Facts
from ffnmem.interventions.effects import effect_table
from ffnmem.interventions.windows import windows
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import At, Prompt, encode
from ffnmem.progress import progress
from ffnmem.validation import Layers, as_list, check_choice, indices

Places = At | Literal["others"] | int | Iterable[int]


@dataclass(frozen=True)
class _Block:
    """One row: in `layers`, the `readers` of a prompt don't see its `sources`."""

    prompt: Prompt
    layers: Sequence[int]
    readers: Sequence[int]
    sources: Sequence[int]

    @property
    def cuts(self) -> list[Cut]:
        return [Cut(layer, self.readers, self.sources) for layer in self.layers]


def knock_out(
    model: Model,
    facts: Facts,
    neurons: Neurons | None = None,
    *,
    at: Places = "answer",
    sources: Places = "subject",
    window: int | None = None,
    layers: Layers = None,
) -> pd.DataFrame:
    """Stop the positions `at` from attending to `sources`, and measure the answer before and after.

    There is one row for each `layer`, with attention blocked in the `window` layers around it, by default a
    fifth of the depth. `layers` gives one row instead, with just those blocked. Positions are named as for
    `at=` elsewhere, or are `"others"` (all outside the subject), or numbers. A position always sees itself.

    With `neurons`, more columns say whether they still fire where the answer is predicted. `firing` is the
    share of their activation that is left: Σ sign(before) · after / Σ |before|. `prob_rescued` is the
    probability with the block in place and the neurons put back to their unblocked activations.
    `prob_silenced` is that with no block and the neurons set to their blocked activations.
    """
    if layers is not None and window is not None:
        raise ValueError("Give window= to slide over all layers, or layers= to block just those, not both.")
    spans = windows(model.n_layers, window) if layers is None else [indices("layer", layers, model.n_layers)]
    prompts = encode(model, facts)
    pairs = None if neurons is None else pairs_by_fact(model, (prompt.fact for prompt in prompts), neurons)
    at, sources = (places if isinstance(places, str) else as_list(places) for places in (at, sources))
    blocks = [
        _Block(prompt, span, _positions(prompt, at), _positions(prompt, sources))
        for prompt in prompts
        for span in spans
    ]

    tables, done = [], 0
    with progress("Blocking attention", len(prompts)) as advance:
        # Each row keeps its neurons' activations, so a batch is sized by rows and not by prompts.
        for rows in batches(model, (block.prompt for block in blocks)):
            own = blocks[done : (done := done + len(rows.prompts))]
            tables.append(_measure(Batch(model, list(dict.fromkeys(rows.prompts))), own, pairs))
            advance(len(own) / len(spans))
    table = pd.concat(tables, ignore_index=True)
    table.insert(2, "first_layer", [block.layers[0] for block in blocks])
    table.insert(3, "last_layer", [block.layers[-1] for block in blocks])
    if layers is None:
        table.insert(2, "layer", np.tile(np.arange(model.n_layers), len(prompts)))
    return table


def _positions(prompt: Prompt, places: Places) -> Sequence[int]:
    if not isinstance(places, str):
        return indices(f"position of {prompt.text!r}", places, len(prompt))
    check_choice("place", places, (*get_args(At), "others"))
    if places == "others":
        return sorted(set(range(len(prompt))) - set(prompt.positions("subject")))
    return prompt.positions(places)


def _measure(
    batch: Batch[Prompt], blocks: list[_Block], pairs: dict[str, Int[ndarray, "neuron 2"]] | None
) -> pd.DataFrame:
    def run(prompt: Prompt, cuts: Sequence[Cut] = ()) -> Variant:
        reads = every_layer(batch.model, prompt.answer, "neurons") if pairs else ()
        return Variant(prompt, reads=reads, cuts=cuts)

    batch.keep_trunk()
    unblocked = dict(zip(batch.prompts, batch.run(map(run, batch.prompts), ranks=True), strict=True))
    before = [unblocked[block.prompt] for block in blocks]
    after = batch.run((run(block.prompt, block.cuts) for block in blocks), ranks=True)
    table = effect_table(batch.model, [block.prompt for block in blocks], before, after)
    return table.assign(**_neuron_columns(batch, blocks, pairs, before, after)) if pairs else table


def _neuron_columns(
    batch: Batch[Prompt],
    blocks: list[_Block],
    pairs: dict[str, Int[ndarray, "neuron 2"]],
    before: list[Outcome],
    after: list[Outcome],
) -> dict[str, list[float]]:
    variants, firing = [], []
    for block, *outcomes in zip(blocks, before, after, strict=True):
        prompt, own = block.prompt, pairs[block.prompt.fact.id]
        free, blocked = (torch.stack(outcome.values) for outcome in outcomes)
        layer, neuron = torch.from_numpy(own).T
        was, now = free[layer, :, neuron], blocked[layer, :, neuron]
        firing.append(float((was.sign() * now).sum() / was.abs().sum()))
        reached = own[own[:, 0] >= block.layers[0]]
        variants += [
            Variant(prompt, change_neurons(reached, prompt.answer, shift=free), cuts=block.cuts),
            Variant(prompt, change_neurons(reached, prompt.answer, shift=blocked)),
        ]
    probs = [outcome.prob for outcome in batch.run(variants)]
    return {"firing": firing, "prob_rescued": probs[::2], "prob_silenced": probs[1::2]}
