"""What a batch's unchanged passes leave behind, for variants to branch from."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ffnmem.engine.packing import Rows


class Trunk:
    """Each block's input and, for a causal model, its keys and values, by prompt and position."""

    def __init__(self, n_prompts: int, length: int) -> None:
        self._shape = (n_prompts, length)
        self._stored: dict[tuple[str, int], Tensor] = {}

    def store(self, name: str, layer: int, prompts: Int[Tensor, " row"], x: Tensor) -> None:
        """Keep `x`, whose first axis is the prompt and whose last but one is the position."""
        if (name, layer) not in self._stored:
            shape = (self._shape[0], *x.shape[1:-2], self._shape[1], x.shape[-1])
            self._stored[name, layer] = x.new_zeros(shape)
        self._stored[name, layer][prompts.to(x.device), ..., : x.shape[-2], :] = x

    def inputs(
        self, layer: int, prompts: Int[Tensor, " variant"], positions: Int[Tensor, "variant token"]
    ) -> Float[Tensor, "variant token model"]:
        return self._stored["input", layer][prompts[:, None], positions]

    def prefix(self, name: str, layer: int, rows: Rows) -> Float[Tensor, "row head prefix channel"]:
        kept = self._stored[name, layer]
        return kept[:, :, : rows.prefix].index_select(0, rows.prompt.to(kept.device))


class PrefixCache:
    """One block's key-value cache: it fills the trunk, or puts its prefix before the rows."""

    def __init__(self, trunk: Trunk, layer: int, rows: Rows, *, filling: bool) -> None:
        self.trunk, self.layer, self.rows, self.filling = trunk, layer, rows, filling

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._through("keys", keys), self._through("values", values)

    def _through(self, name: str, x: Tensor) -> Tensor:
        if self.filling:
            self.trunk.store(name, self.layer, self.rows.prompt, x)
            return x
        return torch.cat([self.trunk.prefix(name, self.layer, self.rows), x], dim=2)
