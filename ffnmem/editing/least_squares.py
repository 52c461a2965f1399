"""Keys, and the least harmful change of values that gives each key its target."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from ffnmem.editing.training_prompts import write_at
from ffnmem.engine.batches import scan
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage, Prompt

# Keeps the system solvable when two keys are equal, and is too small to matter otherwise.
_JITTER = 1e-4
# A spared key keeps about this share of what would reach it. None at all would cost too much elsewhere.
_SLACK = 0.05
# The cosine above which the layer takes two subjects for one. Parting them would only amplify noise.
_SAME = 0.97


def mean_states(
    model: Model, groups: Sequence[Sequence[Prompt]], site: Site, layer: int
) -> Float[Tensor, "group unit"]:
    """Each group's mean state where an edit writes. For `"neurons"` it is the group's key."""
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
    keys: Float[Tensor, "key neuron"],
    root: Float[Tensor, "neuron neuron"],
    *,
    caution: float = 0.0,
    spared: Float[Tensor, "spared neuron"] | None = None,
) -> Float[Tensor, "neuron key"]:
    """U = C⁻¹Kᵀ (K C⁻¹Kᵀ + Λ)⁻¹, for keys K and second moment C = root · rootᵀ.

    For any targets R, adding U R to the values minimises Σᵢ |kᵢ U R − rᵢ|²/λᵢ + E|k U R|², the mean being
    over ordinary activations k. As λ → 0 each key gets its target exactly, as in ROME; one λ > 0 gives MEMIT.
    Here λᵢ = `caution` × kᵢ C⁻¹kᵢᵀ, so that in any model a lone key gets 1/(1 + caution) of its target.
    `spared` keys count as part of C, with a great weight, unless they are as good as equal to a key.
    """

    def whiten(rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(root, rows.T, upper=False).double()

    whitened = free = whiten(keys)
    if spared is not None and len(spared):
        kept = whiten(spared)
        kept = kept[:, (normalize(kept, dim=0).T @ normalize(whitened, dim=0)).amax(1) < _SAME]
        free = whitened - kept @ torch.linalg.solve(_ridged(kept.T @ kept, _SLACK), kept.T @ whitened)
    mixed = torch.linalg.solve(_ridged(whitened.T @ free, caution + _JITTER), free.T).T
    return torch.linalg.solve_triangular(root.T, mixed.float(), upper=True)


def _ridged(gram: Float[Tensor, "key key"], share: float) -> Float[Tensor, "key key"]:
    return gram + share * gram.diagonal().clamp(min=1e-12).diag()
