"""Run a mixture of experts so that its neurons can be read and changed, at the cost of those that fire.

A neuron's activation includes its expert's routing weight, and is zero where the expert isn't chosen. So a
layer's output is its activations times its values, as in a dense FFN.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from ffnmem.model.ffn import FFN, unwrapped
from ffnmem.model.kernels import is_projection, linear, matrix
from ffnmem.model.scope import Hook, hooking, overriding
from ffnmem.model.widening import stored

_VALUES_AT_A_TIME = 4096


@dataclass(frozen=True)
class Routed:
    """A layer's activations, as hooks on its neurons see them. They stand for `size` columns.

    The columns of `x` are the neurons of each token's `chosen` experts, then the dense part's, then those in
    `admitted`: routed neurons that a change gives an activation even where their expert isn't chosen.
    `probe` is added to the layer's output, so that the gradient there can be asked for.
    """

    ffn: FFN
    size: int
    x: Float[Tensor, "token column"]
    chosen: Int[Tensor, "token slot"]
    admitted: Int[Tensor, " neuron"]
    probe: Float[Tensor, "token model"] | None = None

    def detach(self) -> "Routed":
        return replace(self, x=self.x.detach())

    def admit(self, neurons: Int[Tensor, " neuron"]) -> "Routed":
        """A copy with columns for the neurons, and a last one for all that have none, which is never used."""
        new = neurons[(neurons < self.ffn.n_routed) & ~torch.isin(neurons, self.admitted)]
        x = F.pad(torch.cat(self.parts(), dim=1), (0, len(new) + 1))
        return replace(self, x=x, admitted=torch.cat([self.admitted, new]))

    def parts(self) -> tuple[Tensor, ...]:
        """The chosen experts' columns, the dense part's, and the admitted neurons'."""
        ffn = self.ffn
        sizes = [self.chosen.shape[1] * ffn.expert_width, ffn.width - ffn.n_routed, len(self.admitted)]
        return self.x[:, : sum(sizes)].split(sizes, dim=1)

    def columns(self, tokens: Int[Tensor, " entry"], neurons: Int[Tensor, " entry"]) -> Int[Tensor, " entry"]:
        ffn, (fired, dense, _) = self.ffn, (part.shape[1] for part in self.parts())
        fixed = neurons.new_full((self.size,), self.x.shape[1] - 1)
        own = torch.cat([torch.arange(ffn.n_routed, ffn.width, device=neurons.device), self.admitted])
        fixed[own] = torch.arange(fired, fired + dense + len(self.admitted), device=neurons.device)
        if not fired:
            return fixed[neurons]
        found, slot = (self.chosen[tokens] == (neurons // ffn.expert_width)[:, None]).max(1)
        return torch.where(found, slot * ffn.expert_width + neurons % ffn.expert_width, fixed[neurons])

    def dense(self, tokens: Int[Tensor, " kept"] | slice = slice(None)) -> Float[Tensor, "kept neuron"]:
        """Every neuron's activation, for some tokens."""
        ffn, (fired, dense, admitted) = self.ffn, (part[tokens] for part in self.parts())
        within = torch.arange(ffn.expert_width, device=fired.device)
        neurons = (self.chosen[tokens][..., None] * ffn.expert_width + within).flatten(1)
        every = fired.new_zeros(len(fired), self.size).scatter_(1, neurons, fired)
        every[:, ffn.n_routed : ffn.width] = dense
        return every.index_add_(1, self.admitted, admitted)

    def through(self, hook: Hook) -> "Routed":
        """Let a hook see and replace the dense activations. This costs what a dense layer would."""
        every = self.dense()
        if (changed := hook(every)) is None:
            return self
        blocks = self.ffn.all_values()
        parts = (changed - every.detach())[:, : self.ffn.width].split([len(block) for block in blocks], dim=1)
        terms = (linear(part, block.T) for part, block in zip(parts, blocks, strict=True))
        return self.detach().probed(sum(terms))  # type: ignore[arg-type]

    def probed(self, term: Float[Tensor, "token model"]) -> "Routed":
        return replace(self, probe=term if self.probe is None else self.probe + term)


class _Product(nn.Module):
    """Passes activations on. Another rule for the backward pass needs the factors that they were made of."""

    def forward(self, activations: Tensor, *_factors: Tensor) -> Tensor:
        return activations


class Mixture:
    """Stands in for an FFN's `forward`. A dense layer that is narrower than the others is run so, too."""

    def __init__(self, ffn: FFN, size: int, n_experts: int) -> None:
        self.ffn, self.size, self.n_experts = ffn, size, n_experts
        self.points = {site: nn.Identity() for site in ("ffn_input", "routing", "neurons", "ffn")}
        self.product = _Product()
        self.n_chosen = 0
        parts = [] if ffn.down is None else map(unwrapped, nn.Module.children(ffn.dense))
        self._keys = [part for part in parts if is_projection(part) and part is not ffn.down]

    @property
    def n_active(self) -> int:
        """Neurons that one token uses."""
        return self.ffn.width - (self.ffn.n_experts - self.n_chosen) * self.ffn.expert_width

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        x = self.points["ffn_input"](x)
        own, seen, factors = self._route(x, args, kwargs)
        gains = (own[0] if isinstance(own, tuple) else own).reshape(-1, x.shape[-1])
        if gains[:, 2:].any():
            raise ValueError(
                "A hook on the experts' own output, or this kind of mixture, does more than scale it."
            )
        routing = gains.new_zeros(len(gains), self.n_experts)
        if "experts" in seen:
            inputs, chosen, weights = seen["experts"]
            self.n_chosen, routing = chosen.shape[1], routing.scatter(1, chosen, weights * gains[:, :1])
        routing = self.points["routing"](routing)
        chosen = routing.detach().abs().topk(self.n_chosen).indices
        groups = _Groups(chosen, self.ffn.n_experts)

        parts = [self._activations(inputs, groups, routing.gather(1, chosen))] if "experts" in seen else []
        if "dense" in seen:
            activations = seen["dense"][0].flatten(0, -2) * gains[:, 1:2]
            sides = (side for y in factors for side in y.flatten(0, -2).split(activations.shape[1], dim=1))
            parts.append(self.product(activations, *sides))
        routed = Routed(self.ffn, self.size, torch.cat(parts, dim=1), chosen, chosen.new_zeros(0))
        output = self._output(self.points["neurons"](routed), groups, routing, gains[:, 1:2])
        output = self.points["ffn"](output.view(x.shape))
        return (output, *own[1:]) if isinstance(own, tuple) else output

    def _route(self, x: Tensor, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any], list[Tensor]]:
        """Run the FFN's own `forward`, with stubs for the experts and the dense part's down projection.

        The stubs record their inputs, and return the first and the second unit vector. The output's first two
        entries are then the factors by which the model scales the experts' output and the dense part's.
        """
        ffn, seen, factors = self.ffn, {}, []  # type: ignore[var-annotated]

        def stand_in(name: str, entry: int, *given: Tensor, **named: Tensor) -> Tensor:
            seen[name] = (*given, *named.values())
            unit = x.new_zeros(*seen[name][0].shape[:-1], x.shape[-1])
            unit[..., entry] = 1
            return unit

        forwards = {ffn.experts: partial(stand_in, "experts", 0), ffn.down: partial(stand_in, "dense", 1)}
        forwards.pop(None, None)
        with overriding(forwards.items()), hooking((key, factors.append) for key in self._keys):
            return type(ffn.module).forward(ffn.module, x, *args, **kwargs), seen, factors

    def _activations(
        self, inputs: Float[Tensor, "token model"], groups: "_Groups", weights: Float[Tensor, "token slot"]
    ) -> Float[Tensor, "token column"]:
        experts = self.ffn.experts
        name = "gate_up_proj" if experts.has_gate else "up_proj"
        keys = stored(getattr(experts, name)).detach()
        both = groups.multiply(
            inputs[groups.order // self.n_chosen], keys.mT if experts.is_transposed else keys
        )
        if experts.has_bias:
            both = both + stored(getattr(experts, f"{name}_bias")).detach()[groups.chosen]
        if not experts.has_gate:
            return self.product(experts.act_fn(both) * weights[..., None], both).flatten(1)
        sides = both.chunk(2, dim=-1) if experts.is_concatenated else (both[..., ::2], both[..., 1::2])
        return self.product(experts._apply_gate(both) * weights[..., None], *sides).flatten(1)

    def _output(
        self, routed: Routed, groups: "_Groups", routing: Tensor, gain: Float[Tensor, "token 1"]
    ) -> Float[Tensor, "token model"]:
        ffn, (fired, dense, admitted) = self.ffn, routed.parts()
        terms = [] if routed.probe is None else [routed.probe]
        if ffn.experts is not None:
            rows = fired.reshape(-1, ffn.expert_width)[groups.order]
            terms.append(groups.multiply(rows, ffn.expert_values().mT).sum(1))
            if ffn.experts.has_bias:
                terms.append(linear(routing, stored(ffn.experts.down_proj_bias).detach().T))
        if ffn.down is not None:
            terms.append(linear(dense, matrix(ffn.down)))
            if ffn.down.bias is not None:
                terms.append(gain * ffn.down.bias.detach())
        for start in range(0, len(routed.admitted), _VALUES_AT_A_TIME):
            some = slice(start, start + _VALUES_AT_A_TIME)
            # These activations are given, and depend on nothing below.
            terms.append(linear(admitted[:, some].detach(), ffn.values(routed.admitted[some]).T))
        return sum(terms[1:], terms[0])


class _Groups:
    """The (token, slot) pairs in the order of their experts, so that each expert runs one product."""

    def __init__(self, chosen: Int[Tensor, "token slot"], n_experts: int) -> None:
        self.chosen, self.order = chosen, chosen.flatten().argsort(stable=True)
        self._back, self._counts = (
            self.order.argsort(),
            chosen.flatten().bincount(minlength=n_experts).tolist(),
        )

    def multiply(
        self, rows: Float[Tensor, "pair inputs"], weights: Float[Tensor, "expert outputs inputs"]
    ) -> Float[Tensor, "token slot outputs"]:
        products = [linear(own, weights[n]) for n, own in enumerate(rows.split(self._counts)) if len(own)]
        return torch.cat(products)[self._back].unflatten(0, self.chosen.shape)
