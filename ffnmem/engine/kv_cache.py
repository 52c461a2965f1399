"""The trunk: states cached from earlier forward passes, from which variants resume."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.packing import Rows


class Trunk:
    """A cache of a causal model's attention keys and values and, if `with_inputs`, of each block's input.

    A slot is the row of the cached tensors that holds one token. `slots` gives the slot of each position of
    each prompt, so prompts with a common prefix can share slots. Given an `earlier` trunk, its contents are
    copied into the lowest slots.
    """

    def __init__(
        self, slots: Int[ndarray, "prompt position"], *, with_inputs: bool, earlier: "Trunk | None" = None
    ) -> None:
        self.slots, self.with_inputs = slots, with_inputs
        self.size: int = max(int(slots.max()) + 1, earlier.size if earlier else 0)
        self._stored: dict[tuple[str, int], Tensor] = {}
        for (name, layer), kept in earlier._stored.items() if earlier else ():
            if with_inputs or name != "input":
                self._stored[name, layer] = torch.cat(
                    [kept, kept.new_zeros(self.size - len(kept), *kept.shape[1:])]
                )

    def store(
        self, name: str, layer: int, slots: Int[Tensor, " token"], x: Float[Tensor, "token ..."]
    ) -> None:
        if (name, layer) not in self._stored:
            self._stored[name, layer] = x.new_zeros(self.size, *x.shape[1:])
        self._stored[name, layer].index_copy_(0, slots.to(x.device), x.detach())

    def fetch(self, name: str, layer: int, slots: Int[Tensor, " *where"]) -> Tensor:
        kept = self._stored[name, layer]
        return kept.index_select(0, slots.flatten().to(kept.device)).unflatten(0, slots.shape)


@dataclass(frozen=True)
class PrefixCache:
    """One block's key-value cache. It puts each row's prefix before the row's own keys and values.

    `filled` gives the tokens of the rows that the trunk is to keep, and their slots.
    """

    trunk: Trunk
    layer: int
    rows: Rows
    filled: tuple[Int[Tensor, " token"], Int[Tensor, " token"]] | None

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._through("keys", keys), self._through("values", values)

    def _through(self, name: str, x: Float[Tensor, "row head query channel"]) -> Tensor:
        if self.filled:
            tokens, slots = self.filled
            own = x.detach().transpose(1, 2).flatten(0, 1).index_select(0, tokens.to(x.device))
            self.trunk.store(name, self.layer, slots, own)
        if not self.rows.prefix:
            return x
        return torch.cat([self.trunk.fetch(name, self.layer, self.rows.prefix_slots()).transpose(1, 2), x], 2)
