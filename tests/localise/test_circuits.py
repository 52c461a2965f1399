import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import ffnmem
from ffnmem import Fact, Patch
from ffnmem.localise.edges import Edge, Node, Paths
from ffnmem.localise.peers import Peer
from ffnmem.localise.routes import Route
from ffnmem.localise.swaps import Bench, fact_swaps
from ffnmem.model.prompts import encode
from tests import planted
from tests.tiny import ARCHITECTURES

FACT = Fact("We know the capital of France is", "Paris", subject="France")
NEURONS = np.array([(layer, neuron) for layer in (0, 1) for neuron in range(0, 48, 2)])
NODES = [Node("answer", 3, 0), *(Node("subject_neuron", *unit) for unit in NEURONS[::4].tolist())]
NODES += [Node(stage, layer, n) for stage in ("head", "answer_neuron") for layer in (1, 2) for n in (0, 3)]


@pytest.fixture(scope="module")
def found(made):
    return cache(
        lambda number: ffnmem.circuit(made("planted"), planted.FACTS[number], controls=planted.FACTS)
    )


def route_of(model):
    swaps = fact_swaps(model, encode(model, FACT), [Peer("Germany", "Berlin", "controls")], 1)
    return Route(Bench(model, swaps, "neurons"), swaps, NEURONS, gradient=True)


@pytest.mark.parametrize("relation", [0, 2])
def test_the_planted_route_is_found(found, relation):
    circuit, head = found(relation), f"head {planted.MOVING_LAYER}.{relation}"
    neurons = planted.neurons(planted.FACTS[relation])
    assert set(map(tuple, circuit.subject_neurons[["layer", "neuron"]][:3].to_numpy())) == set(neurons)
    strongest = set(map(tuple, circuit.edges[["source", "target"]][:4].to_numpy()))
    assert strongest == {(head, "answer"), *((f"subject_neuron {n}·{m}", head) for n, m in neurons)}
    tests = circuit.tests.set_index(["stage", "test", "choice"])["value"].sort_index()
    assert tests["heads", "necessity", "found"].min() > 0.95
    assert (
        tests["heads", "sufficiency", "found"].min()
        > 0.9
        > 0.1
        > tests["heads", "sufficiency", "random"].max()
    )
    assert tests["heads", "writes", "all"].item() > 0.95
    assert abs(tests["answer_neurons", "necessity", "found"].item()) < 0.1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_heads_effect_is_that_of_two_patches_and_weak_edges_are_first_order(tiny, architecture):
    model = tiny(architecture)
    route, base = route_of(model), FACT.with_subject("Germany")
    transplant = Patch(NEURONS.tolist(), FACT, at="subject")
    hold = Patch(
        ffnmem.attribute(model, base, unit="head", method="gradient").query("layer == 2 and head == 3"), base
    )
    moved, held = (
        ffnmem.measure(model, base, change)["logprob_after"][0] for change in (transplant, [transplant, hold])
    )
    assert route.effects("head", np.array([[2, 3]]))[0] == pytest.approx(moved - held, abs=1e-4)

    estimates = Paths(route).estimates(NODES)
    weak = [edge for edge, size in estimates.items() if 1e-3 < abs(size) < 0.03]
    assert {edge.target.stage for edge in estimates} == {"head", "answer_neuron", "answer"}
    assert np.corrcoef([estimates[edge] for edge in weak], Paths(route).exact(weak))[0, 1] > 0.9


def test_exact_edges_equal_transformer_lens_patching_a_heads_own_input(tiny_folder):
    """The bridge gives each head its own copy of the stream, to which one unit's change can be added."""
    model = ffnmem.load_model(tiny_folder("gpt2"), device="cpu")
    route, bridge = route_of(model), model.bridge
    (swap,) = route.swaps
    at, ids, answer = list(swap.base.subject), torch.tensor([swap.base.ids]), list(swap.base.answer)
    donated = route.bench.donated(swap.base, swap.source, "neurons")
    gap = donated - route.bench.states[swap.base]["neurons"]
    edges = [
        Edge(Node("subject_neuron", layer, n), Node("head", 2, head))
        for layer, n, head in [(0, 4, 1), (1, 8, 3), (0, 10, 0)]
    ]
    ours = Paths(route).exact(edges)

    def transplant(x, hook):
        units = NEURONS[NEURONS[:, 0] == hook.layer(), 1]
        x[0, torch.tensor(at)[:, None], units] = donated[hook.layer()][:, units]
        return x

    def logprob(*hooks):
        every = [*((f"blocks.{layer}.mlp.out.hook_in", transplant) for layer in (0, 1)), *hooks]
        with torch.no_grad():
            return (
                bridge.run_with_hooks(ids, fwd_hooks=every)[0, answer]
                .log_softmax(-1)[range(len(answer)), swap.base.targets]
                .sum()
            )

    bridge.set_use_split_qkv_input(True)
    for (source, target), found in zip(edges, ours, strict=True):

        def undo(x, hook, source=source, target=target):
            x = x.clone()
            x[0, at, target.place] -= (
                gap[source.layer][:, source.place, None] * model.values(source.layer)[source.place]
            )
            return x

        expected = logprob() - logprob(*((f"blocks.2.attn.hook_{part}_input", undo) for part in "qkv"))
        assert found == pytest.approx(float(expected), abs=2e-5)
    assert np.abs(ours).max() > 1e-3


def test_the_graph_file_has_what_its_viewers_require(found, tmp_path):
    graph = json.loads(found(0).save_graph(tmp_path / "graphs" / "ada.json").read_text("utf-8"))
    assert {"slug", "scan", "prompt_tokens", "prompt"} <= graph["metadata"].keys()
    assert graph["qParams"] == {}
    required = {"node_id", "feature", "layer", "ctx_idx", "feature_type", "jsNodeId", "clerp"}
    nodes = {node["node_id"]: node for node in graph["nodes"]}
    assert len(nodes) == len(graph["nodes"])
    assert all(
        required <= node.keys() and node["ctx_idx"] < len(graph["metadata"]["prompt_tokens"])
        for node in nodes.values()
    )
    assert {link[end] for link in graph["links"] for end in ("source", "target")} <= nodes.keys()
    assert [node["layer"] for node in nodes.values() if node["feature_type"] == "logit"] == [
        str(planted.LAYERS + 1)
    ]
    first = min(
        (node for node in nodes.values() if node["layer"] != "E" and node["influence"]),
        key=lambda node: node["influence"],
    )
    assert first["clerp"] == "head 2.0"


def test_the_figure_names_the_route(found):
    ax = ffnmem.plot.circuit(found(0))
    assert any(text.get_text().startswith("2.0") for text in ax.texts)
    assert any("Ada" in label.get_text() and label.get_color() == "black" for label in ax.get_xticklabels())


@pytest.mark.parametrize(
    ("fact", "cause"),
    [
        (Fact("Ada likes", "figs"), "needs a subject"),
        (replace(planted.FACTS[0], relation="other", prompt="[X] is", paraphrases=()), "none were found"),
    ],
)
def test_a_fact_without_other_subjects_is_refused(made, fact, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.circuit(made("planted"), fact, controls=planted.FACTS[:1])
