"""The logit lens: the answer as the head would read it after each sub-layer."""

import numpy as np
import pandas as pd
import torch

from ffnmem.engine.batches import batches
from ffnmem.engine.reading import read_sites
from ffnmem.engine.results import prediction, prompt_table
from ffnmem.engine.unembedding import read_states
from ffnmem.engine.variants import Outcome
from ffnmem.facts.fact import Facts
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode


def logit_lens(model: Model, facts: Facts) -> pd.DataFrame:
    """The answer's probability and rank when the residual stream goes straight to the model's head.

    Each layer has two rows: `site` is "attention" and then "ffn", for the stream once that has been added.
    `gain` is the rise of `logprob` since the row before, or for the first row since the embeddings. The last
    row is the model's own answer.
    """
    prompts = encode(model, facts)
    depth = 2 * model.n_layers
    readings: dict[Prompt, list[Outcome]] = {}
    for batch in batches(model, sorted(prompts, key=len), "Reading each layer"):
        states = [
            torch.cat(
                [seen["input"][0], torch.stack([seen["middle"], seen["residual"]], dim=1).flatten(0, 2)]
            )
            for seen in read_sites(batch, "answer", "input", "middle", "residual")
        ]
        repeated = [prompt for prompt in batch.prompts for _ in range(depth + 1)]
        for prompt, outcome in zip(repeated, read_states(model, repeated, torch.cat(states)), strict=True):
            readings.setdefault(prompt, []).append(outcome)
    outcomes = [outcome for prompt in prompts for outcome in readings[prompt][1:]]
    return prompt_table(
        prompts,
        depth,
        layer=np.tile(np.arange(depth) // 2, len(prompts)),
        site=["attention", "ffn"] * (model.n_layers * len(prompts)),
        prob=[outcome.prob for outcome in outcomes],
        logprob=[outcome.logprob for outcome in outcomes],
        gain=np.diff([[outcome.logprob for outcome in readings[prompt]] for prompt in prompts]).ravel(),
        rank=[outcome.rank for outcome in outcomes],
        prediction=[prediction(model, outcome) for outcome in outcomes],
    )
