"""The prompts that the attribution benchmarks share, and their scores as tensors."""

from dataclasses import replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import ffnmem
from ffnmem.facts.selection import sample
from ffnmem.model.prompts import encode

BERT, GPT2 = "google-bert/bert-base-cased", "openai-community/gpt2"


def one_token_facts(model: ffnmem.Model, count: int) -> list[ffnmem.Fact]:
    """Bundled facts in one wording. `knowledge-neurons` can't take an answer of several tokens."""
    facts = [replace(fact, paraphrases=()) for fact in ffnmem.load_facts("bundled", language="en")]
    usable = [prompt.fact for prompt in encode(model, facts) if len(prompt.targets) == 1]
    return sample(usable, count, seed=0)


def dense(model: ffnmem.Model, table: pd.DataFrame) -> Float[Tensor, "prompt layer neuron"]:
    """The scores of `attribute(..., top_k=None)`, for facts of one wording."""
    ordered = table.assign(fact=table["fact"].factorize()[0]).sort_values(["fact", "layer", "neuron"])
    return torch.tensor(ordered["score"].to_numpy()).view(-1, model.n_layers, model.n_neurons)


def distance(found: Float[Tensor, "prompt layer neuron"], expected: Tensor) -> Float[Tensor, " prompt"]:
    """The length of the difference, relative to that of the expected scores."""
    return (found - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
