"""Where a layer's neurons and their values are, in a dense FFN or in a mixture of experts."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ffnmem.model.kernels import linear, matrix
from ffnmem.model.widening import full_precision, stored


def unwrapped(module: Any) -> Any:
    """The model's own module, where the bridge has put a wrapper in its place."""
    return getattr(module, "original_component", module)


class FFN:
    """A layer's neurons, numbered through each routed expert in turn and then through the dense part.

    The dense part is the one that every token uses: an ordinary FFN, or a mixture's shared expert.
    """

    def __init__(self, mlp: Any) -> None:
        self.module = mlp.original_component
        self.experts = unwrapped(getattr(self.module, "experts", None))
        self.dense = self.module
        self.n_experts = self.expert_width = 0
        if self.experts is not None:
            if getattr(self.experts, "has_post_expert_norm", True):
                raise ValueError(f"its experts, {type(self.experts).__name__}, are of an unsupported kind.")
            shared = (getattr(self.module, name, None) for name in ("shared_experts", "shared_expert"))
            self.dense = unwrapped(next((expert for expert in shared if expert is not None), None))
            self.n_experts, self.expert_width, _ = self.expert_values().shape
        self.bridged = "out" in mlp.submodules
        self.down = (
            None if self.dense is None else unwrapped(mlp.out if self.bridged else self.dense.down_proj)
        )
        self.n_routed = self.n_experts * self.expert_width
        self.width = self.n_routed + (0 if self.down is None else matrix(self.down).shape[1])

    @property
    def value_weights(self) -> list[Tensor]:
        """The parameters that hold the values: the routed experts', and then the dense part's."""
        routed = [] if self.experts is None else [self.experts.down_proj]
        return [stored(weight) for weight in routed + ([] if self.down is None else [self.down.weight])]

    def expert_values(self, weight: Tensor | None = None) -> Float[Tensor, "expert neuron model"]:
        weight = stored(self.experts.down_proj).detach() if weight is None else weight
        return weight if self.experts.is_transposed else weight.mT

    def all_values(self) -> list[Float[Tensor, "neuron model"]]:
        """Views of the values, in one block for each expert and one for the dense part."""
        routed = [] if self.experts is None else list(self.expert_values())
        return routed + ([] if self.down is None else [matrix(self.down).T])

    def values(self, neurons: Int[Tensor, " neuron"]) -> Float[Tensor, "neuron model"]:
        """A copy of the neurons' values, in at least fp32."""
        if self.experts is None:  # Finding each neuron's weight would make a GPU wait.
            return full_precision((values := self.all_values()[0])[neurons.to(values.device)])
        parts = list(self._parts(neurons))
        rows = torch.cat([full_precision(view(weight.detach())[index]) for weight, view, index, _ in parts])
        return rows if len(parts) == 1 else rows[torch.cat([places for *_, places in parts]).argsort()]

    def slopes(self, gradient: Float[Tensor, "token model"]) -> Float[Tensor, "token neuron"]:
        """The gradient in every activation, routed or not, given that in the FFN's output."""
        return torch.cat([linear(gradient, block) for block in self.all_values()], dim=1)

    def shifted(
        self, neurons: Int[Tensor, " neuron"], change: Float[Tensor, "neuron model"]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight, and a copy with `change` added to the values. It is fp32 where half would round."""
        for weight, view, index, places in self._parts(neurons):
            if len(places):
                rows = change.to(weight.device)[places] + view(weight.detach())[index]
                exact = torch.equal(rows.to(weight.dtype).to(rows.dtype), rows)
                copy = weight.detach().to(weight.dtype if exact else rows.dtype, copy=True)
                view(copy)[index] = rows.to(copy.dtype)
                yield weight, copy

    def _parts(self, neurons: Tensor) -> Iterator[tuple[Tensor, Any, tuple[Tensor, ...], Tensor]]:
        """Each weight, its view as values, its neurons' index in that view, and their places in `neurons`."""
        weights = self.value_weights
        neurons = neurons.to(weights[0].device)
        if self.experts is not None:
            (places,) = (neurons < self.n_routed).nonzero(as_tuple=True)
            index = neurons[places] // self.expert_width, neurons[places] % self.expert_width
            yield weights[0], self.expert_values, index, places
        if self.down is not None:
            (places,) = (neurons >= self.n_routed).nonzero(as_tuple=True)
            yield weights[-1], lambda w: matrix(self.down, w).T, (neurons[places] - self.n_routed,), places


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not list(module.children())
