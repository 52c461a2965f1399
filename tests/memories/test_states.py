"""Inputs, hidden states and logits equal those of plain transformers."""

import pytest
import torch

import ffnmem
from ffnmem import Fact, Span, hidden_states, tokenize, unembed
from tests import tiny as tiny_models
from tests.oracle import scaled

TEXTS = ["The capital of France is Paris, and France is large.", "France", "Rome is old."]
FACT = Fact("The capital of France is", "Paris", subject="France")
ARCHITECTURES = ["gpt2", "gpt_neox", "llama", "bert"]


def plain_states(judge, ids, site, hooks=()):
    seen = []
    watch = [(site, n, lambda x: seen.append(x) or x) for n in range(len(judge.blocks))]
    judge.log_probs(ids, [0], [*hooks, *watch])
    return torch.cat(seen)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("site", ["channels", "attention", "neurons", "ffn", "residual"])
def test_states_come_in_input_order_and_show_what_is_applied(tiny, oracle, architecture, site):
    model, judge = tiny(architecture), oracle(architecture)
    with ffnmem.applied(model, ffnmem.Scale([(0, 3)], 5.0)):
        found = hidden_states(model, TEXTS, site)
    for text, states in zip(TEXTS, found, strict=True):
        ids = judge.tokenizer(text).input_ids
        expected = plain_states(judge, ids, site, scaled([(0, 3)], range(len(ids)), 5.0))
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)


def test_a_span_selects_every_mention_and_each_reduces(tiny):
    model = tiny("bert")
    whole = hidden_states(model, TEXTS)
    twice, once, never = hidden_states(model, TEXTS, at=Span("France"))
    assert twice.shape[1] == 2 * once.shape[1] > never.shape[1] == 0
    torch.testing.assert_close(once, whole[1][:, 1:-1])
    sums = hidden_states(model, TEXTS, each=lambda passage, x: (len(passage), x.sum().item()))
    assert sums == [(x.shape[1], pytest.approx(x.sum().item())) for x in whole]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_last_states_unembed_to_the_models_predictions(tiny, oracle, architecture):
    model, judge = tiny(architecture), oracle(architecture)
    passages = [p for p in tokenize(model, [FACT, TEXTS[0]], length=8, predict=True) if p.answer]
    assert len(passages) > 2
    for passage, states in zip(
        passages, hidden_states(model, passages, "residual", at="answer"), strict=True
    ):
        expected = judge.log_probs(passage.ids, passage.answer)
        torch.testing.assert_close(unembed(model, states)[-1].log_softmax(1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_cut_text_keeps_every_token(tiny, oracle, architecture):
    passages = tokenize(tiny(architecture), TEXTS[0], length=5)
    assert max(map(len, passages)) == 5
    expected = oracle(architecture).tokenizer(TEXTS[0], add_special_tokens=False).input_ids
    assert [p.ids[at] for p in passages for at in p.body] == expected


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_an_ffns_output_is_read_as_a_value_is(tiny, architecture):
    model = tiny(architecture)
    table = ffnmem.project_values(model, [(1, 4)], corpus=TEXTS)
    best = unembed(model, model.values(1)[4], written_by=1, corpus=TEXTS).topk(10)
    assert best.indices.tolist() == table["token_id"].tolist()
    assert best.values.tolist() == pytest.approx(table["logit"].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tokenize(model, [3]), "Expected texts"),
        (lambda model: tokenize(model, "Paris", length=2), "at least 3"),
        (lambda model: hidden_states(model, "Paris " * 5000), "past the limit"),
        (lambda model: hidden_states(model, "Paris", "gate"), "Unknown site"),
        (lambda model: unembed(model, torch.zeros(3)), "Expected vectors"),
        (lambda model: unembed(model, model.values(0), written_by=99), "A layer must"),
    ],
)
def test_mistakes_are_named(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny("bert"))


def test_half_precision_weights_do_not_round_the_vectors_that_are_read(tmp_path):
    folder = tiny_models.save("llama", tmp_path / "llama", torch.bfloat16)
    half, full = (ffnmem.load_model(folder, dtype=dtype) for dtype in ("bf16", "fp32"))
    vectors = torch.randn(3, half.d_model, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(unembed(half, vectors), unembed(full, vectors), atol=1e-5, rtol=1e-5)


def test_routing_is_not_a_site_that_can_be_named(tiny):
    with pytest.raises(ValueError, match="Unknown site"):
        hidden_states(tiny("gpt2"), FACT, "routing")
    with pytest.raises(ValueError, match="Unknown site"):
        ffnmem.Steer([1.0], layer=0, site="routing")
