"""Attention knock-out (Geva et al. 2023), and what it does to a fact's neurons."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from ffnmem.engine.batches import Batch, batches
from ffnmem.engine.reading import every_layer
from ffnmem.engine.results import effect_table
from ffnmem.engine.variants import Cut, Steps, Variant, change_units
from ffnmem.facts.fact import Facts
from ffnmem.interventions.base import Intervention, P, prepared
from ffnmem.interventions.windows import windows
from ffnmem.model.language_model import Model
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import Passage, Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.units import Neurons, Units, as_neurons
from ffnmem.validation import Layers, as_list, indices, layers_or_all


@dataclass(frozen=True, kw_only=True)
class Block(Intervention):
    """In `layers`, by default all, stop the positions `at` from attending to `sources`.

    A position can always attend to itself. Special tokens and a causal model's first position are attention
    sinks, and blocking them does harm whatever the prompt says. They are therefore blocked only when
    `sources` gives their positions as numbers. If named sources, such as the subject, start at a causal
    model's first position, a BOS token is prepended as the sink, in both the blocked and the unblocked run.
    """

    at: At = "answer"
    sources: At = "subject"
    layers: Layers = None

    def __post_init__(self) -> None:
        layers = None if self.layers is None else tuple(as_list(self.layers))
        vars(self).update(at=as_place(self.at), sources=as_place(self.sources), layers=layers)

    def prepare(self, model: Model, passage: P) -> P:
        exposed = not (model.masked or isinstance(self.sources, tuple)) and passage.body.start == 0
        return (
            passage.with_sink(model.vocabulary.sink)
            if exposed and 0 in passage.positions(self.sources)
            else passage
        )

    def steps(self, model: Model) -> Steps:
        layers = layers_or_all(self.layers, model.n_layers)

        def cuts(passage: Passage) -> list[Cut]:
            readers, sources = passage.positions(self.at), passage.positions(self.sources)
            if not isinstance(self.sources, tuple):
                sources = tuple(p for p in sources if (p in passage.body if model.masked else p > 0))
            return [Cut(layer, readers, sources) for layer in layers]

        return cuts


@splits()
@isolated
def knock_out(
    model: Model,
    facts: Facts,
    neurons: Neurons | None = None,
    *,
    at: At = "answer",
    sources: At = "subject",
    window: int | None = None,
    layers: Layers = None,
) -> pd.DataFrame:
    """Stop the positions `at` from attending to `sources`, and measure the answer before and after.

    There is one row for each `layer`, with attention blocked in the `window` layers around it, by default a
    fifth of the depth. `layers` gives one row instead, with just those blocked. Each is a `Block`.

    With `neurons`, more columns say whether they still fire where the answer is predicted. `firing` is the
    share of their activation that is left: Σ sign(before) · after / Σ |before|. `prob_rescued` is the
    probability with the block in place and the neurons put back to their unblocked activations.
    `prob_silenced` is that with no block and the neurons set to their blocked activations.
    """
    if layers is not None and window is not None:
        raise ValueError("Give window= to slide over all layers, or layers= to block just those, not both.")
    spans = windows(model.n_layers, window) if layers is None else [indices("layer", layers, model.n_layers)]
    at, sources, units = (
        as_place(at),
        as_place(sources),
        None if neurons is None else as_neurons(model, neurons),
    )
    blocks = [Block(at=at, sources=sources, layers=span) for span in spans]
    prompts, steps = (
        prepared(model, encode(model, facts), blocks[:1]),
        [block.steps(model) for block in blocks],
    )
    rows = [(prompt, own) for prompt in prompts for own in steps]
    tables, done = [], 0
    # Each row keeps its neurons' activations, so a batch is sized by rows and not by prompts.
    for some in batches(model, [prompt for prompt, _ in rows], "Blocking attention"):
        batch = Batch(model, list(dict.fromkeys(some.prompts)))
        tables.append(_measure(batch, rows[done : (done := done + len(some.prompts))], units))
    table = pd.concat(tables, ignore_index=True)
    table.insert(2, "first_layer", [span[0] for span in spans] * len(prompts))
    table.insert(3, "last_layer", [span[-1] for span in spans] * len(prompts))
    if layers is None:
        table.insert(2, "layer", np.tile(np.arange(model.n_layers), len(prompts)))
    return table


def _measure(batch: Batch[Prompt], rows: list[tuple[Prompt, Steps]], units: Units | None) -> pd.DataFrame:
    reads = {p: every_layer(batch.model, p.answer, "neurons") if units else () for p in batch.prompts}
    batch.keep_trunk()
    unblocked = dict(
        zip(reads, batch.run((Variant(p, reads=reads[p]) for p in reads), ranks=True), strict=True)
    )
    blocked = [Variant.of(prompt, steps, reads[prompt]) for prompt, steps in rows]
    before, after = [unblocked[prompt] for prompt, _ in rows], batch.run(blocked, ranks=True)
    table = effect_table(batch.model, [prompt for prompt, _ in rows], before, after)
    if units is None:
        return table
    variants, firing = [], []
    for (prompt, _), variant, *outcomes in zip(rows, blocked, before, after, strict=True):
        own, (free, cut) = units.of(prompt.fact), (torch.stack(outcome.values) for outcome in outcomes)
        layer, neuron = torch.from_numpy(own).T
        was, now = free[layer, :, neuron], cut[layer, :, neuron]
        firing.append(float((was.sign() * now).sum() / was.abs().sum()))
        reached = own[own[:, 0] >= variant.cuts[0].layer]
        variants += [
            Variant(prompt, change_units(reached, prompt.answer, shift=free), cuts=variant.cuts),
            Variant(prompt, change_units(reached, prompt.answer, shift=cut)),
        ]
    probs = [outcome.prob for outcome in batch.run(variants)]
    return table.assign(firing=firing, prob_rescued=probs[::2], prob_silenced=probs[1::2])
