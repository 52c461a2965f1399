"""The logit lens: the answer as the head would read it after each sub-layer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ffnmem.engine.batches import batches
from ffnmem.engine.reading import read_sites
from ffnmem.engine.results import answer_columns, prompt_table
from ffnmem.engine.sides import combined
from ffnmem.engine.unembedding import read_states
from ffnmem.engine.variants import Outcome, Variant
from ffnmem.facts.fact import Facts
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits


@splits()
@isolated
def logit_lens(model: Model, facts: Facts) -> pd.DataFrame:
    """The answer's probability and rank when the residual stream goes straight to the model's head.

    Each layer has two rows: `site` is "attention" and then "ffn", for the stream once that has been added.
    `gain` is the rise of `logprob`, or of `margin` if there is a rival answer, since the row before or the
    embeddings. The last row is the model's own answer.
    """
    prompts = encode(model, facts)
    model.require("parts", "logit_lens")
    depth = 2 * model.n_layers
    readings: dict[Prompt, list[Outcome]] = {}
    sides = {prompt: [replace(side) for side in prompt.sides] for prompt in prompts}
    for batch in batches(
        model, sorted((side for own in sides.values() for side in own), key=len), "Reading each layer"
    ):
        states = [
            torch.cat(
                [seen["input"][0], torch.stack([seen["middle"], seen["residual"]], dim=1).flatten(0, 2)]
            )
            for seen in read_sites(batch, "answer", "input", "middle", "residual")
        ]
        repeated = [prompt for prompt in batch.prompts for _ in range(depth + 1)]
        for prompt, outcome in zip(repeated, read_states(model, repeated, torch.cat(states)), strict=True):
            readings.setdefault(prompt, []).append(outcome)
    steps = [
        [combined(Variant(p), step) for step in zip(*(readings[side] for side in sides[p]), strict=True)]
        for p in prompts
    ]
    table = prompt_table(
        prompts,
        depth,
        layer=np.tile(np.arange(depth) // 2, len(prompts)),
        site=["attention", "ffn"] * (model.n_layers * len(prompts)),
        **answer_columns(model, prompts, [outcome for own in steps for outcome in own[1:]]),
    )
    table.insert(6, "gain", np.diff([[outcome.score for outcome in own] for own in steps]).ravel())
    return table
