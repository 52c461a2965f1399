"""The change of values that gives each key its target, at the least cost to ordinary text and other keys."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from ffnmem.editing.edits import Update
from ffnmem.model.kernels import linear

# Each of these is the ridge term of one kind of key, as a share of the key's own weight kᵢ C⁻¹kᵢᵀ.
# Keeps the system solvable when two keys are equal, and is too small to matter otherwise.
_JITTER = 1e-4
# For the keys of earlier edits, spared keys and context keys (see `keys.py`), in that order. About this share
# of the new edit's effect on such a key remains. Removing the whole effect would disturb other text too much.
_EARLIER, _SPARED, _CONTEXT = 0.01, 0.05, 0.25
# The cosine above which the layer takes two subjects for one. Parting them would only amplify noise.
_SAME = 0.97

Keys = Float[Tensor, "key neuron"]


def solve(
    keys: Keys,
    root: Float[Tensor, "neuron neuron"],
    *,
    caution: float = 0.0,
    earlier: Keys | None = None,
    spared: Keys | None = None,
    context: Keys | None = None,
) -> Float[Tensor, "neuron key"]:
    """U = C⁻¹Kᵀ (K C⁻¹Kᵀ + Λ)⁻¹, for keys K and second moment C = root · rootᵀ.

    For any targets R, adding U R to the values minimises Σᵢ |kᵢ U R − rᵢ|²/λᵢ + E|k U R|², the mean being
    over ordinary activations k. As λ → 0 each key gets its target exactly, as in ROME; one λ > 0 gives MEMIT.
    Here λᵢ = `caution` × kᵢ C⁻¹kᵢᵀ, so that in any model a lone key gets 1/(1 + caution) of its target.

    `earlier`, `spared` and `context` are more rows of K, whose target is zero, in falling order of weight.
    A spared or context key is left out if it is as good as equal to a key or an earlier key.
    """

    def whiten(rows: Tensor | None) -> Tensor:
        rows = keys[:0] if rows is None else rows
        return torch.linalg.solve_triangular(root, rows.T, upper=False).T.contiguous()

    parts = [(whiten(keys), caution + _JITTER), (whiten(earlier), max(caution, _EARLIER))]
    edited = normalize(torch.cat([rows for rows, _ in parts]), dim=1)
    for rows, ridge in ((whiten(spared), _SPARED), (whiten(context), _CONTEXT)):
        parts.append((rows[linear(normalize(rows, dim=1), edited).amax(1) < _SAME], ridge))
    whitened = torch.cat([rows for rows, _ in parts])
    gram = linear(whitened, whitened).double()
    ridges = torch.cat([torch.full((len(rows),), ridge) for rows, ridge in parts])
    gram.diagonal().add_(ridges * gram.diagonal().clamp(min=1e-12))
    mixing = torch.linalg.solve(gram, torch.eye(len(gram), len(keys), dtype=gram.dtype))
    return torch.linalg.solve_triangular(root.T, (whitened.T.double() @ mixing).float(), upper=True)


def extended(
    earlier: Update | None,
    keys: Keys,
    directions: Float[Tensor, "neuron key"],
    targets: Float[Tensor, "key model"],
) -> Update:
    """Add new rank-one terms to an earlier update, by one step of recursive least squares.

    The earlier terms' directions are corrected to cancel their effect on the new keys. Each term's value thus
    stays the target of one key, so that dropping a term undoes that fact's edit.
    """
    if earlier is not None:
        assert earlier.activations is not None
        directions = torch.cat([earlier.keys - directions @ (keys @ earlier.keys), directions], dim=1)
        keys, targets = torch.cat([earlier.activations, keys]), torch.cat([earlier.values, targets])
    return Update(torch.arange(len(directions)), directions, targets, keys)
