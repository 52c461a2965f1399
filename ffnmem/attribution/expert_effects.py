"""The experts that a fact uses, and what each of them does for its answer."""

import numpy as np
import pandas as pd
import torch

from ffnmem.engine.batches import batches
from ffnmem.engine.results import prompt_table
from ffnmem.engine.variants import Change, Read, Variant
from ffnmem.facts.fact import Facts
from ffnmem.interventions.holding import routed_layers
from ffnmem.model.language_model import Model, checked
from ffnmem.model.places import At
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits


@splits()
@isolated
def experts(model: Model, facts: Facts, *, at: At = "all") -> pd.DataFrame:
    """A row for each expert that a router chooses at the positions `at`, with its routing `weight`.

    `effect` is the exact fall in the answer's log-probability, in nats, when that expert's neurons are zeroed
    at that position alone. For a fact with a rival answer it is the fall of the margin.
    """
    layers, prompts = routed_layers(checked(model), "experts"), encode(model, facts)
    tables = {}
    for batch in batches(model, sorted(prompts, key=len), "Zeroing each expert", every_neuron=False):
        batch.keep_trunk()
        reads = {p: [Read("routing", layer, p.positions(at)) for layer in layers] for p in batch.prompts}
        clean = batch.run(Variant(prompt, reads=own) for prompt, own in reads.items())
        for prompt, outcome in zip(batch.prompts, clean, strict=True):
            weights = torch.stack(outcome.values, dim=1).cpu().numpy()
            place, depth, expert = np.nonzero(weights)
            position, layer = np.array(prompt.positions(at))[place], np.array(layers)[depth]
            rows = zip(position.tolist(), layer.tolist(), expert.tolist(), strict=True)
            after = batch.run(_without(model, prompt, *row) for row in rows)
            tables[prompt] = prompt_table(
                [prompt],
                len(expert),
                position=position,
                token=[prompt.tokens[number] for number in position],
                layer=layer,
                expert=expert,
                weight=weights[place, depth, expert].astype(float),
                effect=[outcome.score - one.score for one in after],
            )
    return pd.concat([tables[prompt] for prompt in prompts], ignore_index=True)


def _without(model: Model, prompt: Prompt, position: int, layer: int, expert: int) -> Variant:
    width = model.network.ffns[layer].expert_width
    return Variant(prompt, [Change("neurons", layer, [position], np.arange(width) + expert * width, 0.0)])
