import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import HoldRouting, Scale
from ffnmem.engine.batches import run
from ffnmem.engine.forward import Branch, Pass
from ffnmem.engine.variants import Outcome, Read, Variant
from ffnmem.localise.edges import Paths
from ffnmem.model.prompts import encode
from tests import planted, planted_mixture
from tests.oracle import scaled
from tests.oracle_case import FACT, TEXTS

# In "glm4_moe", layer 0 is dense with 48 neurons. The others have 4 experts of 16, and a shared one of 16.
NAMED = [(0, -1, 47), (1, 2, 5), (2, -1, 3)]
PLACES = [(0, 47), (1, 37), (2, 67)]


def test_neurons_are_named_by_layer_expert_and_neuron(tiny, oracle):
    model, judge = tiny("glm4_moe"), oracle("glm4_moe")
    table = ffnmem.attribute(model, FACT, method="gradient", top_k=None)
    sizes = {(0, -1): 48} | {(layer, expert): 16 for layer in (1, 2) for expert in range(-1, 4)}
    assert table.groupby(["layer", "expert"])["neuron"].nunique().to_dict() == sizes
    assert len(table) == sum(sizes.values())
    (prompt,) = encode(model, FACT)
    expected = judge.of(prompt, scaled(PLACES, range(len(prompt)), 5.0)).item()
    for units in (NAMED, pd.DataFrame(NAMED, columns=["layer", "expert", "neuron"])):
        assert ffnmem.amplify(model, FACT, units, factor=5)["logprob_after"][0] == pytest.approx(
            expected, abs=1e-4
        )


@pytest.mark.parametrize(
    ("architecture", "units", "message"),
    [
        ("glm4_moe", [(1, 5)], "by layer, expert and neuron"),
        ("glm4_moe", [(1, 4, 0)], "Expert 4 is out of range"),
        ("glm4_moe", [(0, 0, 0)], "Expert 0 is out of range"),
        ("glm4_moe", [(1, 0, 16)], "Neuron 16 is out of range"),
        ("gpt_oss", [(1, -1, 0)], "Expert -1 is out of range"),
        ("gpt2", [(1, 0, 0)], "gpt2 has none"),
    ],
)
def test_neurons_that_a_model_lacks_are_refused(tiny, architecture, units, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.ablate(tiny(architecture), FACT, units)


def test_a_pass_holds_only_the_neurons_that_fire_but_a_read_has_them_all(tiny, oracle):
    model, widths = tiny("glm4_moe"), []
    (prompt,) = encode(model, FACT)
    with model.network.hooks([("neurons", 1, lambda routed: widths.append(routed.x.shape[1]))]):
        (found,) = run(
            model, [Variant(prompt, reads=[Read("neurons", 1, range(len(prompt)))])], gradient=True
        )
    assert widths == [3 * 16]
    for ours, plain in zip((found.values, found.gradients), oracle("glm4_moe").read(prompt), strict=True):
        torch.testing.assert_close(ours[0], plain[1], atol=1e-4, rtol=0)


def test_routing_is_live_unless_it_is_held(tiny, oracle):
    model, judge = tiny("gpt_oss"), oracle("gpt_oss")
    (prompt,) = encode(model, FACT)
    neurons = [(0, expert, neuron) for expert in range(4) for neuron in range(24)]
    zeroed = scaled([(0, 48 * expert + neuron) for _, expert, neuron in neurons], range(len(prompt)))
    routing = judge.read(prompt, "routing")[0]
    live, held = judge.of(prompt, zeroed), judge.of(prompt, [*zeroed, ("routing", 1, lambda _: routing[1:])])
    assert abs(live - held) > 0.01
    for change in (Scale(neurons), ffnmem.erase(model, neurons)):
        for changes, expected in (([change], live), ([change, HoldRouting()], held)):
            assert ffnmem.measure(model, FACT, changes)["logprob_after"][0] == pytest.approx(
                float(expected), abs=1e-4
            )
    with ffnmem.applied(model, HoldRouting()):
        assert ffnmem.ablate(model, FACT, neurons)["logprob_after"][0] == pytest.approx(float(held), abs=1e-4)
        held_text = ffnmem.generate(model, FACT)["before"]
    assert held_text.equals(ffnmem.generate(model, FACT)["before"])


def test_the_table_of_experts_has_each_choice_and_its_effect(tiny, oracle):
    model, judge = tiny("glm4_moe"), oracle("glm4_moe")
    (prompt,), table = encode(model, FACT), ffnmem.experts(model, FACT)
    assert len(table) == 2 * 2 * len(prompt)
    np.testing.assert_allclose(table.groupby(["position", "layer"])["weight"].sum(), 1.5, atol=1e-5)
    for row in table.nlargest(3, "effect").itertuples():
        hooks = scaled([(row.layer, 16 * row.expert + n) for n in range(16)], [row.position])
        assert row.effect == pytest.approx(float(judge.of(prompt) - judge.of(prompt, hooks)), abs=1e-4)
    ax = ffnmem.plot.expert_map(table)
    assert sorted(int(text.get_text()) for text in ax.texts) == sorted(table["expert"])
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="needs a mixture of experts"):
        ffnmem.experts(tiny("gpt2"), FACT)


def test_facts_taught_to_a_mixture_are_found_in_their_experts(tmp_path, monkeypatch):
    neurons = planted_mixture.save(tmp_path, seed=12)
    model, facts = ffnmem.load_model(tmp_path), list(neurons)
    for method in ("specific", "transplant"):
        found = ffnmem.locate(model, facts, method=method, k=8, controls=planted.FACTS)
        assert set(planted_mixture.ranks(found, neurons)) <= {1, 2, 3}
    verdict = ffnmem.verify(model, facts[0], controls=planted.FACTS, samples=19)
    assert planted_mixture.ranks(verdict.neurons, neurons)[0] == 1
    # Estimates are to first order, so they must equal the exact effects of a change that is small enough.
    whole = Paths._gaps.func
    monkeypatch.setattr(Paths, "_gaps", property(lambda self: {k: x / 200 for k, x in whole(self).items()}))
    found = ffnmem.circuit(model, facts[0], controls=planted.FACTS)
    # The neuron was trained beside its own subject alone, so it takes others to carry the fact elsewhere.
    for table in (verdict.carriers, found.subject_neurons):
        assert planted_mixture.ranks(table, neurons)[0] <= 5
    edges = found.edges.dropna()
    assert np.corrcoef(edges["estimate"], edges["exact"])[0, 1] > 0.95


def test_a_watching_hook_sees_and_changes_a_mixture_as_if_it_were_dense(tiny, oracle):
    model, judge = tiny("glm4_moe"), oracle("glm4_moe")
    (prompt,), leaves = encode(model, FACT), []

    def raised(x):
        leaves.append((x.detach() + 0.1).requires_grad_())
        return leaves[-1]

    with model.network.running(), torch.enable_grad():
        hidden = Pass(model, [Branch(Variant(prompt), 0, 0, 0, Outcome())]).forward(
            watch=[("neurons", 1, raised)]
        )
        found = model.network.head(hidden).log_softmax(-1)
    expected = judge.log_probs(prompt.ids, prompt.answer, [("neurons", 1, raised)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    slopes = torch.autograd.grad((found + expected)[:, 5].sum(), leaves)
    torch.testing.assert_close(slopes[0], slopes[1][0], atol=1e-4, rtol=0)


def test_cards_and_figures_name_the_expert(tiny):
    model = tiny("glm4_moe")
    assert "Layer 1, expert 2, neuron 5" in repr(ffnmem.neuron_cards(model, NAMED, FACT, corpus=TEXTS))
    ax = ffnmem.plot.top_neurons(ffnmem.attribute(model, FACT, neurons=NAMED))
    assert {label.get_text() for label in ax.get_yticklabels()} == {"0·-1·47", "1·2·5", "2·-1·3"}
    plt.close(ax.figure)
    chance = ffnmem.locate(model, FACT, method="random", k=1000)
    assert len(chance) == len(chance.drop_duplicates(["layer", "expert", "neuron"])) == 48 + 2 * 80
