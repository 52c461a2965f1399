from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.attribution.ranking import METHODS
from ffnmem.model.scope import current
from tests.attribution.cases import ATS, FACTS, check_additive, distance, every_architecture, scored

every_method = pytest.mark.parametrize("method", METHODS)


@every_architecture
def test_gradient_and_activation_equal_the_oracle(architecture, tiny, oracle):
    model, judge = tiny(architecture), oracle(architecture)
    check_additive(model, "gradient", lambda prompt, at: torch.mul(*judge.read(prompt))[:, at])
    for at in ATS:
        for prompt, positions, found in scored(model, "activation", at=at):
            assert distance(found, judge.read(prompt)[0][:, positions].mean(1, keepdim=True)) < 1e-4


@every_method
def test_rows_are_in_input_order_best_first_and_independent_of_the_batch(method, tiny):
    model = tiny("llama")
    facts = [FACTS[1], replace(FACTS[0], paraphrases=["[X] speaks"])]
    table = ffnmem.attribute(model, facts, method=method, top_k=5)
    assert table["prompt"].tolist() == [prompt for f in facts for prompt in f.prompts for _ in range(5)]
    assert table.groupby("prompt")["score"].is_monotonic_decreasing.all()
    cramped = replace(model, memory=100_000)
    alone = pd.concat(
        [ffnmem.attribute(cramped, f, method=method, top_k=5) for f in facts], ignore_index=True
    )
    pd.testing.assert_frame_equal(
        table.drop(columns="gap", errors="ignore"),
        alone[table.columns.drop("gap", errors="ignore")],
        rtol=2e-3,
        atol=0,
    )


@every_method
def test_all_methods_mean_the_same_neuron_and_rank_a_subset_as_they_do_the_whole(method, tiny):
    model, pairs = tiny("gemma2"), [(2, 7), (0, 47), (1, 0), (2, 7)]
    whole = ffnmem.attribute(model, FACTS[1], method=method, top_k=None)
    fired = ffnmem.activations(model, FACTS[1], top_k=None).groupby(["layer", "neuron"])["activation"].mean()
    assert np.allclose(whole.set_index(["layer", "neuron"])["activation"].sort_index(), fired, atol=1e-4)
    some = ffnmem.attribute(model, FACTS[1], method=method, neurons=pairs)
    expected = whole[[pair in pairs for pair in zip(whole["layer"], whole["neuron"], strict=True)]]
    assert some["neuron"].tolist() == expected["neuron"].tolist()
    assert np.allclose(some["score"], expected["score"], rtol=1e-2, atol=0)


@every_method
def test_half_precision_stays_close_and_no_hook_outlives_the_call(method, tiny, tiny_folder):
    model = ffnmem.load_model(tiny_folder("gpt_neox"), dtype="bf16", device="cpu")
    ((*_, found),), ((*_, expected),) = (scored(m, method, FACTS[1:]) for m in (model, tiny("gpt_neox")))
    assert distance(found, expected) < 0.5
    assert not current().hooks


def test_each_fact_gets_its_own_subset(tiny):
    neurons = pd.DataFrame({"fact": [fact.id for fact in FACTS], "layer": [0, 2], "neuron": [3, 4]})
    table = ffnmem.attribute(tiny("bert"), FACTS, method="ablation", neurons=neurons)
    assert table[list(neurons)].to_numpy().tolist() == neurons.to_numpy().tolist()


@every_method
def test_an_empty_subset_gives_no_rows(method, tiny):
    assert ffnmem.attribute(tiny("gpt2"), FACTS[1], method=method, neurons=[]).empty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "Unknown method 'magic'.*ablation.*relp"),
        ({"at": "nowhere"}, "Unknown at"),
        ({"top_k": 0}, "top_k must"),
        ({"steps": 5}, "steps belongs to integrated_gradients"),
        ({"tolerance": 0.1}, "tolerance belongs to integrated_gradients"),
        ({"method": "integrated_gradients", "steps": 0}, "steps must"),
        ({"method": "integrated_gradients", "tolerance": float("nan")}, "tolerance must"),
        ({"method": "integrated_gradients", "steps": 5, "tolerance": 0.1}, "not both"),
        ({"method": "direct", "at": "all"}, "'direct' is not defined at='all'"),
        ({"method": "logprob_increase", "at": "subject"}, "'logprob_increase' is not defined"),
        ({"neurons": [(3, 0)]}, "Layer 3 is out of range"),
        ({"at": "subject"}, "needs a subject"),
    ],
)
def test_mistakes_are_named(options, message, tiny):
    with pytest.raises(ValueError, match=message):
        ffnmem.attribute(tiny("gpt2"), Fact("The capital of France is", "Paris"), **options)


def test_a_request_past_a_limit_is_refused_before_any_text_is_read(tiny, monkeypatch):
    monkeypatch.setattr("ffnmem.attribution.ranking.encode", None)
    monkeypatch.setattr("ffnmem.validation.MOST_ROWS", 100)
    fact = ffnmem.Fact("It is", "Paris")
    with pytest.raises(ValueError, match="Lower top_k"):
        ffnmem.attribute(tiny("gpt2"), fact, top_k=None)
    with pytest.raises(ValueError, match="the limit is 100,000"):
        ffnmem.attribute(tiny("gpt2"), fact, method="integrated_gradients", steps=10**8)
