"""Exact head and edge effects beside TransformerLens's hooks, and a whole circuit in plain forward passes.

python benchmarks/circuits.py [CAUSAL MODEL]
"""

import logging
import sys
from functools import partial

import numpy as np
import torch
from _timing import compare, timed
from transformer_lens.model_bridge import TransformerBridge

import ffnmem
from ffnmem.localise.edges import Edge, Node, Paths
from ffnmem.localise.peers import Peer
from ffnmem.localise.routes import Route
from ffnmem.localise.swaps import Bench, fact_swaps
from ffnmem.model.prompts import encode

EDGES = 50


class Hooked:
    """The transplant through a plain bridge. As in TransformerLens's patching, each effect takes a pass."""

    def __init__(self, route: Route) -> None:
        self.route, (self.swap,) = route, route.swaps
        self.bridge = TransformerBridge.boot_transformers(route.model.name, device="cpu").eval()
        self.ids, self.at = torch.tensor([self.swap.base.ids]), list(self.swap.base.subject)
        self.donated = route.bench.donated(self.swap.base, self.swap.source, "neurons")
        self.gap = self.donated - route.bench.states[self.swap.base]["neurons"]
        _, self.plain = self.bridge.run_with_cache(self.ids, names_filter=lambda name: "o.hook_in" in name)
        self.moved = {}
        self.logprob((lambda name: "o.hook_in" in name, lambda x, hook: self.moved.update({hook.layer(): x})))

    def logprob(self, *hooks) -> float:
        def transplant(x, hook):
            units = self.route.neurons[self.route.neurons[:, 0] == hook.layer(), 1]
            x[0, torch.tensor(self.at)[:, None], units] = self.donated[hook.layer()][:, units]
            return x

        moved = [(f"blocks.{n}.mlp.out.hook_in", transplant) for n in np.unique(self.route.neurons[:, 0])]
        logits = self.bridge.run_with_hooks(self.ids, fwd_hooks=[*moved, *hooks])
        return float(logits[0, -1].log_softmax(-1)[self.swap.base.targets[0]])

    def head(self, layer: int, head: int) -> float:
        def hold(x, hook):
            x[0, -1, head] = self.plain[f"blocks.{layer}.attn.o.hook_in"][0, -1, head]
            return x

        return self.logprob((f"blocks.{layer}.attn.o.hook_in", hold))

    def edge(self, source: Node, target: Node) -> float:
        value = self.route.model.values(source.layer)[source.place]

        def undo(x, hook):
            x = x.clone()
            x[0, self.at, target.place] -= self.gap[source.layer][:, source.place, None] * value
            return x

        def only_at_the_answer(x, hook):
            return torch.cat([self.moved[target.layer][:, :-1], x[:, -1:]], 1)

        inputs = [(f"blocks.{target.layer}.attn.hook_{part}_input", undo) for part in "qkv"]
        return self.logprob(*inputs, (f"blocks.{target.layer}.attn.o.hook_in", only_at_the_answer))


def main(name: str = "openai-community/gpt2-medium") -> None:
    model = ffnmem.load_model(name, device="cpu")
    fact = next(fact for fact in ffnmem.load_facts("bundled") if fact.id == "capital/France/en")
    circuit, seconds = timed(partial(ffnmem.circuit, model, fact))
    swaps = fact_swaps(model, encode(model, fact)[:1], [Peer("Germany", "Berlin", "controls")], 1)
    neurons = circuit.subject_neurons[["layer", "neuron"]].to_numpy()
    route = Route(Bench(model, swaps, "neurons"), swaps, neurons, gradient=True)
    nodes = {row.node: Node(row.stage, row.layer, row.place) for row in circuit.nodes.itertuples()}
    edges = [Edge(nodes[row.source], nodes[row.target]) for row in circuit.edges.itertuples()]
    edges = [edge for edge in edges if edge.target.stage == "head"][:EDGES]
    heads = np.argwhere(np.ones((model.n_layers, model.n_heads)))
    ours = {
        "heads": timed(partial(route.effects, "head", heads), 2),
        "edges": timed(partial(Paths(route).exact, edges), 2),
    }
    with torch.no_grad():
        hooked = Hooked(route)
        _, plain = timed(partial(hooked.bridge, hooked.ids), 5)
        print(f"A whole circuit: {seconds:.3g} s, or {seconds / plain:.0f} plain passes of {plain:.3g} s")
        theirs = {"heads": timed(lambda: [hooked.head(*head) for head in heads.tolist()])}
        hooked.bridge.set_use_split_qkv_input(True)
        theirs["edges"] = timed(lambda: [hooked.edge(*edge) for edge in edges])
        whole = hooked.logprob()
    for work, (effects, seconds) in ours.items():
        logprobs, slow = theirs[work]
        error = np.abs(whole - np.array(logprobs) - effects).max()
        compare(f"{len(effects)} {work}, which agree to {error:.0e} nats", seconds, "TransformerLens", slow)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
