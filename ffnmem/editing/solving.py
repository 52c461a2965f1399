"""Keys, and the least harmful change of values that gives each key its target."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.editing.lessons import Lesson, write_at
from ffnmem.model.engine import scan
from ffnmem.model.model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage

# Keeps the system solvable when two keys are equal, and is too small to matter otherwise.
_JITTER = 1e-4


def site_means(model: Model, lessons: Sequence[Lesson], site: Site, layer: int) -> Float[Tensor, "site unit"]:
    """The mean state over each site's prompts, where the edit writes. For `"neurons"` it is the site's key."""
    groups = [group for lesson in lessons for group in lesson.sites]
    places: dict[Passage, tuple[int, int]] = {}
    for row, group in enumerate(groups):
        for prompt in group:
            end = len(prompt) if model.masked else write_at(prompt) + 1
            places[replace(prompt, ids=prompt.ids[:end], answer=(), targets=())] = row, write_at(prompt)
    means = torch.zeros(len(groups), model.n_neurons if site == "neurons" else model.d_model)

    def add(prompts: Sequence[Passage], _layer: int, states: Tensor) -> None:
        rows, positions = zip(*(places[prompt] for prompt in prompts), strict=True)
        means.index_add_(0, torch.tensor(rows), states[range(len(rows)), positions].float().cpu())

    scan(model, list(places), add, site=site, layers=[layer])
    return means / torch.tensor([len(group) for group in groups])[:, None]


def solve(
    keys: Float[Tensor, "key neuron"], root: Float[Tensor, "neuron neuron"], caution: float = 0.0
) -> Float[Tensor, "neuron key"]:
    """U = C⁻¹Kᵀ (K C⁻¹Kᵀ + λI)⁻¹, for keys K, second moment C = root · rootᵀ and λ = `caution`.

    Adding U R to the values minimises |K U R − R|² + λ E|k U R|² over ordinary activations k, for any
    targets R. With λ = 0 each key gets its target exactly, as in ROME; with λ > 0 it is MEMIT's update.
    """
    whitened = torch.linalg.solve_triangular(root, keys.T, upper=False).double()
    gram = whitened.T @ whitened
    gram += torch.diag(caution + _JITTER * gram.diagonal().clamp(min=1e-12))
    mixed = torch.linalg.solve(gram, whitened.T).T.float()
    return torch.linalg.solve_triangular(root.T, mixed, upper=True)
