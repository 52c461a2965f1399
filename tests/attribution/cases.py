"""The facts that the attribution tests share, and their tables as tensors."""

import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from tests.tiny import ARCHITECTURES

FACTS = [
    Fact("In New Zealand they speak [Y] at home.", "English and French", subject="New Zealand"),
    Fact("法国的首都是", "巴黎", subject="法国"),
]
ATS = ["answer", "subject", "subject_last", "all"]
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def scored(model, method, facts=FACTS, *, at="answer", column="score", **options):
    """Each prompt, its positions, and every neuron's score as (layer, place, neuron)."""
    table = ffnmem.attribute(model, facts, method=method, at=at, top_k=None, **options)
    order = [name for name in ("layer", "position", "neuron") if name in table]
    for prompt in encode(model, facts):
        rows = table[table["fact"] == prompt.fact.id].sort_values(order)
        grid = torch.tensor(rows[column].to_numpy()).view(model.n_layers, -1, model.n_neurons)
        yield prompt, list(prompt.positions(at)), grid


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def check_additive(model, method, expected, ats=ATS, **options):
    """`expected(prompt, positions)` gives (layer, position, neuron) scores, which add up over positions."""
    for at in ats:
        apart = scored(model, method, at=at, by_position=True, **options)
        for (prompt, positions, each), (*_, pooled) in zip(
            apart, scored(model, method, at=at, **options), strict=True
        ):
            truth = expected(prompt, positions)
            assert distance(each, truth) < 1e-3
            assert distance(pooled, truth.sum(1, keepdim=True)) < 1e-3
