from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ffnmem
from ffnmem import Fact
from ffnmem.interventions.windows import windows
from ffnmem.model.alignment import align
from ffnmem.model.prompts import encode
from ffnmem.tracing.corruption import corruption
from tests import planted
from tests.tiny import ARCHITECTURES
from tests.tracing.plain_trace import noise_hooks, plain_trace, put

FACT = Fact("In Peru they speak", "Spanish", subject="Peru")
CHINESE = Fact("法国的首都是", "巴黎", subject="法国")
FARMER = planted.FACTS[0]


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    return {
        kind: ffnmem.load_model(planted.save(tmp_path_factory.mktemp(kind), kind))
        for kind in ("planted", "twin")
    }


def runs(model, fact, samples=1, swap=None, noise=3.0):
    prompt = encode(model, fact)[0]
    return prompt, corruption(model, [prompt], samples=samples, noise=noise, swap=swap, seed=0)(prompt)


def judge(model, oracle, fact, table, *, samples=1, swap=None, window=2, hold=None):
    """Log-probabilities are compared too, because a random model's probabilities are all near zero."""
    clean, corrupted = runs(model, fact, samples, swap)
    restored = np.array(
        [plain_trace(oracle, clean, c, align(clean, c), table, window, hold) for c in corrupted]
    )
    low = np.array([[oracle.of(c, noise_hooks(c)).item()] for c in corrupted])
    assert np.abs(table["log_effect"]).max() > 0.01
    np.testing.assert_allclose(table["log_effect"], (restored - low).mean(0), atol=1e-4)
    np.testing.assert_allclose(table["prob"], np.exp(restored).mean(0), rtol=2e-4)
    np.testing.assert_allclose(table["effect"], table["prob"] - table["prob_corrupted"], atol=1e-12)
    np.testing.assert_allclose(table["prob_corrupted"], np.exp(low).mean(), rtol=2e-4)
    np.testing.assert_allclose(table["prob_clean"], oracle.of(clean).exp().item(), rtol=2e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_trace_equals_one_plain_pass_per_cell(tiny, oracle, architecture):
    model = tiny(architecture)
    table = ffnmem.trace(model, FACT, samples=2, window=2)
    assert len(table) == 3 * model.n_layers * len(encode(model, FACT)[0])
    judge(model, oracle(architecture), FACT, table, samples=2)


def test_a_trace_of_gpt2_equals_plain_passes(real, oracle):
    name, fact = "openai-community/gpt2", Fact("Paris is in", "France", subject="Paris")
    table = ffnmem.trace(real(name), fact, samples=1)
    judge(real(name), oracle(name), fact, table[::7], window=3)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bert"])
@pytest.mark.parametrize("swap", ["智利", "美", "沙特阿拉伯", ["英国", "新西兰"]], ids=str)
def test_swapped_subjects_of_any_length_equal_plain_passes(tiny, oracle, architecture, swap):
    table = ffnmem.trace(tiny(architecture), CHINESE, swap=swap, window=3)
    judge(tiny(architecture), oracle(architecture), CHINESE, table[::2], swap=swap, window=3)


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "bert"])
@pytest.mark.parametrize("hold", ["ffn", "attention"])
def test_a_held_sub_layer_equals_plain_passes(tiny, oracle, architecture, hold):
    table = ffnmem.trace(tiny(architecture), FACT, samples=1, window=2, hold=hold)
    judge(tiny(architecture), oracle(architecture), FACT, table, hold=hold)


def test_an_earlier_mention_of_a_swapped_subject_is_traced_too(tiny, oracle):
    fact = Fact("Peru: in Peru they speak", "Spanish", subject="Peru")
    table = ffnmem.trace(tiny("llama"), fact, swap="Italy", sites="residual")
    assert table.query("role == 'subject_first' and position < 3")["log_effect"].abs().max() > 0.01
    judge(tiny("llama"), oracle("llama"), fact, table, swap="Italy")


def test_by_role_restores_all_the_masks_together(tiny):
    table = ffnmem.trace(tiny("bert"), CHINESE, sites="residual", samples=2, by_role=True)
    top = table[table["layer"] == 2].set_index("role")
    assert top["token"].to_dict() == {
        "before": "[CLS]",
        "subject_first": "法",
        "subject_last": "国",
        "following": "的首都是。[SEP]",
        "last": "[MASK][MASK]",
    }
    assert top.loc["last", "prob"] == pytest.approx(top.loc["last", "prob_clean"], rel=1e-4)


def test_a_role_shows_a_character_once_however_many_bytes_it_has(tiny):
    fact = Fact("[X]的爸爸🥐是", "巴黎", subject="法国")
    table = ffnmem.trace(tiny("gpt2"), fact, sites="ffn", samples=1, by_role=True)
    assert table.loc[table["role"] == "following", "token"].iloc[0].removeprefix("的") == "爸爸🥐"


def test_roles(farm):
    def roles(fact):
        table = ffnmem.trace(farm["planted"], fact, sites="ffn", samples=1)
        return table.query("layer == 0")["role"].tolist()

    assert roles(Fact("Every year the Farmer Ada now likes", "figs pears", subject="the Farmer Ada")) == [
        *[
            "before",
            "before",
            "subject_first",
            "subject_middle",
            "subject_last",
            "following",
            "last",
            "answer",
        ]
    ]
    assert roles(Fact("Ada", "figs", subject="Ada")) == ["subject_last"]


@pytest.mark.parametrize("options", [{"samples": 3}, {"swap": "Farmer Ben"}, {"method": "gradient"}], ids=str)
def test_tracing_points_to_the_planted_layer(farm, options):
    def peaks(kind):
        table = ffnmem.trace(farm[kind], planted.FACTS[6:12], sites=["ffn", "attention"], **options)
        summary = ffnmem.mean_by_role(table, value="log_effect" if "method" in options else "effect")
        return summary.sort_values("mean").groupby("site").last()

    found = peaks("planted")
    assert tuple(found.loc["ffn", ["role", "layer"]]) == ("subject_last", planted.LAYER)
    assert tuple(found.loc["attention", ["role", "layer"]]) == ("last", planted.MOVING_LAYER)
    assert peaks("twin").loc["ffn", "mean"] < 0.1 * found.loc["ffn", "mean"]


def test_holding_the_ffn_removes_the_effect_below_the_planted_layer(farm):
    def early(hold):
        table = ffnmem.trace(farm["planted"], FARMER, sites="residual", at="subject_last", hold=hold)
        return table.query(f"layer < {planted.LAYER}")["effect"].mean()

    assert early("ffn") < 0.1 * early(None)
    assert early("attention") > 0.9 * early(None)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom", "roberta"])
def test_the_gradient_estimate_is_exact_to_first_order(tiny, architecture):
    exact, estimate = (
        ffnmem.trace(tiny(architecture), FACT, samples=2, noise=0.02, window=1, method=method)["log_effect"]
        for method in ("exact", "gradient")
    )
    assert np.linalg.norm(exact - estimate) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("architecture", ["gemma2", "bert"])
def test_noise_is_three_standard_deviations_on_the_subject_alone(tiny, oracle, architecture):
    clean, corrupted = runs(tiny(architecture), FACT, samples=100)
    noise = torch.stack([run.noise for run in corrupted])
    embedded = oracle(architecture).model.get_input_embeddings()(torch.tensor(clean.ids))
    subject = list(clean.subject)
    assert noise[:, subject].std().item() == pytest.approx(3 * embedded[subject].std().item(), rel=0.05)
    assert noise.count_nonzero() == noise[:, subject].numel()


@pytest.mark.parametrize(
    "verb", [ffnmem.trace, partial(ffnmem.trace_neurons, top_k=2)], ids=["cells", "neurons"]
)
def test_a_row_depends_on_its_seed_and_not_on_other_facts_or_memory(tiny, verb):
    model = tiny("gpt2")
    alone = verb(model, FACT, samples=2, at="subject")
    together = verb(replace(model, memory=200_000), [CHINESE, FACT], samples=2, at="subject")
    pd.testing.assert_frame_equal(together[-len(alone) :].reset_index(drop=True), alone, atol=1e-4)
    assert not np.allclose(
        verb(model, FACT, samples=2, at="subject", seed=1)["log_effect"], alone["log_effect"]
    )


def test_swap_takes_facts_and_mappings_and_passes_over_the_same_subject(farm):
    trace = partial(ffnmem.trace, farm["planted"], FARMER, sites="ffn")
    expected = trace(swap="Farmer Ben")
    assert expected["prompt"].unique().tolist() == list(FARMER.prompts)
    for swap in (planted.FACTS[3], {FARMER.id: "Farmer Ben"}, ["Farmer Ada", "Farmer Ben"]):
        pd.testing.assert_frame_equal(trace(swap=swap), expected)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
@pytest.mark.parametrize("swap", [None, "沙特阿拉伯"])
def test_traced_neurons_equal_plain_passes(tiny, oracle, architecture, swap):
    model, plain = tiny(architecture), oracle(architecture)
    table = ffnmem.trace_neurons(model, CHINESE, [(0, 3), (1, 7), (1, 8)], samples=1, swap=swap)
    clean, (corrupted,) = runs(model, CHINESE, swap=swap)
    noise, place = noise_hooks(corrupted), corrupted.subject[-1]
    states, hidden = (
        plain.read(clean)[0][:, clean.subject[-1]],
        plain.read(corrupted, hooks=noise)[0][:, place],
    )
    assert len(table) == 3
    best = ffnmem.trace_neurons(model, CHINESE, table, samples=1, swap=swap, top_k=1)
    assert best["neuron"].tolist() == table["neuron"][:1].tolist()
    assert table["effect"].is_monotonic_decreasing
    for row in table.itertuples():
        state = states[row.layer, row.neuron]

        def restore(x, neuron=row.neuron, state=state):
            return put(place, x[0, place].index_fill(0, torch.tensor(neuron), state), x)

        gain = plain.of(corrupted, [*noise, ("neurons", row.layer, restore)]) - plain.of(corrupted, noise)
        expected = [gain.item(), state.item(), hidden[row.layer, row.neuron].item()]
        assert [row.log_effect, row.activation, row.activation_corrupted] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("top_k", [3, None])
def test_tracing_finds_the_planted_neurons(farm, top_k):
    fact = replace(FARMER, paraphrases=())
    table = ffnmem.trace_neurons(farm["planted"], fact, top_k=top_k, swap="Farmer Ben")
    assert len(table) == (top_k or planted.LAYERS * planted.NEURONS)
    assert set(zip(table["layer"][:3], table["neuron"][:3], strict=True)) == set(planted.neurons(FARMER))


@given(st.integers(1, 60), st.integers(1, 130))
def test_a_window_holds_its_layer_and_is_whole_away_from_the_ends(depth, width):
    spans = windows(depth, width)
    assert len(spans) == depth
    for layer, span in enumerate(spans):
        assert layer in span
        assert len(span) == width or span.start == 0 or span.stop == depth


def test_the_default_window_is_the_papers_at_its_depth():
    assert windows(48, None)[20] == range(15, 25)
    assert windows(12, None)[5] == range(4, 7)


@pytest.mark.parametrize(
    ("fact", "options", "message"),
    [
        (Fact("A", "b"), {}, "needs a subject"),
        (replace(FACT, subject="Chile"), {}, "not in the prompt"),
        (FACT, {"sites": "mlp"}, "Unknown site 'mlp'"),
        (FACT, {"sites": []}, "No site"),
        (FACT, {"window": 0}, "window must"),
        (FACT, {"samples": 0}, "samples must"),
        (FACT, {"seed": "a"}, "seed must"),
        (FACT, {"noise": float("nan")}, "noise must"),
        (FACT, {"swap": "Peru"}, "can tell from 'Peru'"),
        (FACT, {"swap": 3}, "swap takes subjects"),
        (FACT, {"swap": " "}, "is empty"),
        (FACT, {"swap": {"other": "Chile"}}, "no subject for the fact"),
        (FACT, {"hold": "residual"}, "Unknown hold"),
        (FACT, {"hold": "ffn", "method": "gradient"}, "hold needs"),
        (FACT, {"at": "first"}, "Unknown at"),
    ],
)
def test_mistakes_are_named(tiny, fact, options, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.trace(tiny("gpt2"), fact, **options)
