"""A circuit's edges: how much of one unit's change reaches the answer through another unit, directly.

An edge is a path along the residual stream alone, with every sub-layer between its two units frozen. Its
effect is measured by path patching (Wang et al. 2022). In a peer's prompt under the transplant, only this
path is given the source unit's activation without the transplant, and the effect is the fall of the answer's
log-probability.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ffnmem.engine.forward import Branch, Pass
from ffnmem.engine.reading import by_site, every_layer
from ffnmem.engine.variants import SITES, Change, Outcome, Read, Variant, entries
from ffnmem.interventions.base import applied
from ffnmem.localise.routes import Route
from ffnmem.model.network import Site
from ffnmem.units import Kind

KINDS: dict[str, Kind] = {"subject_neuron": "neuron", "head": "head", "answer_neuron": "neuron"}
# The stages that each stage has edges to.
_FEEDS = {"subject_neuron": ("head",), "head": ("answer_neuron", "answer"), "answer_neuron": ("answer",)}


class Node(NamedTuple):
    """A unit of one of the `KINDS` of stage, or the "answer", which lies above the last layer."""

    stage: str
    layer: int
    place: int

    @property
    def depth(self) -> int:
        """The number of its sub-layer. Each layer has attention, and then an FFN."""
        return 2 * self.layer + (KINDS.get(self.stage) == "neuron")


class Edge(NamedTuple):
    source: Node
    target: Node


@dataclass(frozen=True)
class Paths:
    """The edges in the one prompt of a `route`, which was recorded with gradients."""

    route: Route

    def estimates(self, nodes: Sequence[Node]) -> dict[Edge, float]:
        """Every edge among the nodes, to first order, from one backward pass for each target.

        The pass is cut at every sub-layer's output, so a backward pass goes through one sub-layer alone.
        """
        route, (swap,) = self.route, self.route.swaps
        model, answer = route.model, list(swap.base.answer)
        computed: dict[tuple[Site, int], Tensor] = {}
        leaves: dict[tuple[Site, int], Tensor] = {}

        def cut(site: Site, layer: int, x: Tensor) -> Tensor:
            computed[site, layer], leaves[site, layer] = x, x.detach().requires_grad_()
            return leaves[site, layer]

        watch = [(site, n, partial(cut, site, n)) for site in SITES.values() for n in range(model.n_layers)]
        found: dict[Edge, float] = {}
        with applied(model, route.transplant), model.network.running(), torch.enable_grad():
            hidden = Pass(model, [Branch(Variant(swap.base), 0, 0, 0, Outcome())]).forward(watch=watch)
            log_probs = model.network.head(hidden).float().log_softmax(-1)
            for target in [node for node in nodes if node.stage != "subject_neuron"]:
                sources = [
                    s for s in nodes if target.stage in _FEEDS.get(s.stage, ()) and s.depth < target.depth
                ]
                if target.stage == "answer":
                    total = log_probs[range(len(answer)), swap.base.targets].sum()
                else:
                    site, own = self._entries(target)
                    slope = route.moved[swap].gradients[site][target.layer][:, own]
                    total = (_rows(computed[site, target.layer])[answer][:, own] * slope).sum()
                places = list(dict.fromkeys((self._entries(s)[0], s.layer) for s in sources))
                if sources and total.requires_grad:
                    inputs = [leaves[place] for place in places]
                    slopes = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
                    found |= self._first_order(sources, target, dict(zip(places, slopes, strict=True)))
        return found

    def _first_order(
        self, sources: Sequence[Node], target: Node, slopes: dict[tuple[Site, int], Tensor]
    ) -> dict[Edge, float]:
        sums: dict[tuple[str, int], np.ndarray] = {}
        for stage, layer in dict.fromkeys(source[:2] for source in sources):
            kind = KINDS[stage]
            product = (
                self._gaps[stage][layer] * _rows(slopes[SITES[kind], layer])[list(self._positions(stage))]
            )
            sums[stage, layer] = self.route.by_unit(kind, product[None])[0].numpy()
        return {Edge(source, target): float(sums[source[:2]][source.place]) for source in sources}

    def exact(self, edges: Sequence[Edge]) -> np.ndarray:
        """Path patching. One run finds what each target would compute, and another gives it that."""
        route, (swap,) = self.route, self.route.swaps
        model, prompt, sites = route.model, swap.base, list(SITES.values())
        (whole,) = route.run(
            [Variant(prompt, reads=every_layer(model, range(len(prompt)), *sites))], head=False
        )
        held = by_site(model, sites, whole.values)

        def isolating(source: Node, target: Node) -> Variant:
            (site, own), at = self._entries(source), self._positions(source.stage)
            back = held[site][source.layer][list(at)][:, own] - self._gaps[source.stage][source.layer][:, own]
            later = range(0 if model.masked else at[0], len(prompt))
            changes = [Change(site, source.layer, at, own, 0.0, back)]
            for layer, is_ffn in (divmod(depth, 2) for depth in range(source.depth + 1, target.depth)):
                between = SITES["neuron" if is_ffn else "head"]
                changes.append(Change(between, layer, later, None, 0.0, held[between][layer, later.start :]))
            reads = (
                []
                if target.stage == "answer"
                else [Read(self._entries(target)[0], target.layer, prompt.answer)]
            )
            return Variant(prompt, changes, reads)

        outcomes = dict(zip(edges, route.run(isolating(*edge) for edge in edges), strict=True))
        inner, variants = [edge for edge in edges if edge.target.stage != "answer"], []
        for edge in inner:
            site, own = self._entries(edge.target)
            change = Change(
                site, edge.target.layer, prompt.answer, own, 0.0, outcomes[edge].values[0][:, own]
            )
            variants.append(Variant(prompt, [change]))
        outcomes |= zip(inner, route.run(variants), strict=True)
        return route.moved[swap].outcome.logprob - np.array([outcomes[edge].logprob for edge in edges])

    def _entries(self, node: Node) -> tuple[Site, np.ndarray]:
        kind = KINDS[node.stage]
        return SITES[kind], entries(self.route.model, kind, np.array([node[1:]]))[:, 1]

    def _positions(self, stage: str) -> Sequence[int]:
        prompt = self.route.swaps[0].base
        return prompt.subject if stage == "subject_neuron" else prompt.answer

    @cached_property
    def _gaps(self) -> dict[str, Tensor]:
        """What the transplant adds to each stage's activations, at its positions."""
        bench, (swap,) = self.route.bench, self.route.swaps
        at_subject = bench.donated(swap.base, swap.source, "neurons") - bench.states[swap.base]["neurons"]
        return {stage: self.route.gap(swap, kind) for stage, kind in KINDS.items()} | {
            "subject_neuron": at_subject
        }


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])
