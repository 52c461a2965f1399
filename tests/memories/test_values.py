import numpy as np
import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from tests.oracle import scaled

FACT = Fact("法国的首都是", "巴黎", subject="法国")


def test_a_value_is_read_through_the_final_norm_without_its_bias(tiny, oracle):
    plain, size = oracle("gpt2").model, len(oracle("gpt2").tokenizer)
    value = plain.transformer.h[1].mlp.c_proj.weight[7]
    normed = (value - value.mean()) / value.std(correction=0) * plain.transformer.ln_f.weight
    logits = plain.lm_head(normed)[:size]
    table = ffnmem.project_values(tiny("gpt2"), [(2, 0), (1, 7)], top_k=5, direction="both")[10:]
    expected = [*logits.topk(5).indices.tolist(), *logits.topk(5, largest=False).indices.tolist()]
    assert list(table["token_id"]) == expected
    assert list(table["rank"]) == [1, 2, 3, 4, 5] * 2
    np.testing.assert_allclose(table["logit"], (logits - logits.mean())[expected], atol=1e-3)


def test_a_masked_model_is_read_by_the_slope_of_its_head_in_context(tiny, oracle):
    model, judge = tiny("bert"), oracle("bert")
    (prompt,) = encode(model, FACT)
    norm, states = (
        judge.blocks[2].output.LayerNorm,
        judge.read(prompt, "residual")[0][-1, list(prompt.answer)],
    )
    value = judge.blocks[2].output.dense.weight[:, 4]
    direction = (value - value.mean()) * norm.weight
    direction = direction / direction.square().mean().sqrt()
    _, slopes = torch.autograd.functional.jvp(judge.model.cls, states, direction.expand_as(states))
    slope = slopes.mean(0)[:-1]
    table = ffnmem.project_values(model, [(2, 4)], facts=FACT)
    np.testing.assert_allclose(table["logit"], (slope - slope.mean()).topk(10).values, atol=1e-3)


def test_gemma_applies_its_norm_after_the_ffn_too(tiny, oracle):
    plain = oracle("gemma2").model
    mlp, norm = plain.model.layers[0].mlp, plain.model.layers[0].post_feedforward_layernorm
    logits = plain.lm_head(plain.model.norm(norm(mlp.down_proj.weight[:, 3])))[:-1]
    table = ffnmem.project_values(tiny("gemma2"), [(0, 3)])
    np.testing.assert_allclose(table["logit"], (logits - logits.mean()).topk(10).values, atol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox", "bloom", "bert", "roberta"])
def test_raising_a_neuron_raises_the_tokens_it_promotes(tiny, oracle, architecture):
    model, judge = tiny(architecture), oracle(architecture)
    table = ffnmem.project_values(model, [(2, n) for n in range(8)], direction="both", facts=FACT)
    assert (np.sign(table["rise"]) == np.sign(table["logit"])).mean() > 0.9
    (prompt,) = encode(model, FACT)
    raised = scaled([(2, 0)], prompt.answer, 1.0, torch.ones(3, 48))
    change = judge.log_probs(prompt.ids, prompt.answer, raised) - judge.log_probs(prompt.ids, prompt.answer)
    np.testing.assert_allclose(table["rise"][:20], change.mean(0)[list(table["token_id"][:20])], atol=1e-4)


def test_every_token_is_readable_and_padding_rows_are_left_out(tiny):
    model = tiny("gpt2")
    tokens = ffnmem.project_values(model, [(0, 0)], top_k=10**6)["token"]
    assert len(tokens) == len(model.vocabulary.tokenizer)
    assert "\\xe6" in set(tokens)
    assert not tokens.str.contains("[\ufffdĠ]").any()


def test_all_neurons_equal_one_at_a_time(tiny):
    model = tiny("bert")
    every = ffnmem.project_values(model, top_k=2)
    assert len(every) == 2 * 3 * 48
    one = ffnmem.project_values(model, [(1, 9)], top_k=2)
    np.testing.assert_allclose(every.query("layer == 1 and neuron == 9")["logit"], one["logit"], atol=1e-4)


def test_mistakes_are_named(tiny):
    with pytest.raises(ValueError, match="direction"):
        ffnmem.project_values(tiny("gpt2"), [(0, 0)], direction="up")
    with pytest.raises(ValueError, match="too little text"):
        ffnmem.project_values(tiny("bert"), [(0, 0)], corpus=["a"])


def test_no_neurons_give_an_empty_table(tiny):
    table = ffnmem.project_values(tiny("gpt2"), [], facts=FACT)
    assert table.empty
    assert {"token", "logit", "rise"} <= set(table)
