"""Gradients in gates: one gate a unit, shared by all of a prompt's positions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import batches
from ffnmem.engine.memory import room_for
from ffnmem.engine.reading import every_layer
from ffnmem.engine.variants import Variant, change_units
from ffnmem.model.kernels import matrix
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage, Prompt

NO_UNITS = np.zeros((0, 2), dtype=np.int64)
# The log-odds of a near-certain answer are mostly rounding error.
_LEAST_DOUBT = 0.02


@dataclass(frozen=True)
class Gates:
    """Each unit's estimated part in the answer's log-odds, from all positions and from the subject's alone.

    Log-odds, because the log-probability of a sure answer barely moves until much of its support is gone.
    """

    prob: float
    everywhere: Float[Tensor, "layer unit"]
    at_subject: Float[Tensor, "layer unit"]


def zeroing(prompt: Passage, units: Int[ndarray, "zeroed 2"], site: Site = "neurons") -> Variant:
    return Variant(prompt, change_units(units, range(len(prompt)), site=site))


def gates(
    model: Model, trials: Sequence[tuple[Prompt, Int[ndarray, "zeroed 2"]]], site: Site
) -> Iterator[Gates]:
    """The gates of each prompt while its units are zeroed."""
    zeroed = (units for _, units in trials)
    for batch in batches(model, [prompt for prompt, _ in trials], "Taking gradients"):
        variants = [
            Variant(p, zeroing(p, next(zeroed), site).changes, every_layer(model, p.positions("all"), site))
            for p in batch.prompts
        ]
        for prompt, outcome in zip(batch.prompts, batch.run(variants, gradient=True), strict=True):
            parts = torch.stack(outcome.products)
            parts /= 1 if prompt.contested else max(-math.expm1(outcome.logprob), _LEAST_DOUBT)
            subject = parts[:, list(prompt.subject)] if prompt.subject else parts
            yield Gates(outcome.prob, parts.sum(1).cpu(), subject.sum(1).cpu())


class CleanGates:
    """The gates of unchanged prompts, each computed once for as long as memory allows."""

    def __init__(self, model: Model, site: Site) -> None:
        self.model, self.site = model, site
        self._kept: dict[Prompt, Gates] = {}

    @property
    def shape(self) -> tuple[int, int]:
        """Layers, and units in each."""
        reader = self.model.network.projection(0, "mlp.out" if self.site == "neurons" else "attn.o")
        return self.model.n_layers, matrix(reader).shape[1]

    def of(self, prompts: Sequence[Prompt]) -> dict[Prompt, Gates]:
        if len(self._kept) > room_for(self.model, 2 * self.model.n_layers * self.model.n_neurons):
            self._kept = {prompt: self._kept[prompt] for prompt in prompts if prompt in self._kept}
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._kept]
        self._kept.update(zip(new, gates(self.model, [(p, NO_UNITS) for p in new], self.site), strict=True))
        return {prompt: self._kept[prompt] for prompt in prompts}
