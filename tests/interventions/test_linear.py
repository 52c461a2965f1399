from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.interventions.linear import collapse
from ffnmem.model.prompts import encode

TEXTS = ["The capital of France is Paris, and in Peru they speak Spanish.", "法国的首都是巴黎。"]
FACTS = [Fact("The capital of Peru is", "Lima"), Fact("法国的首都是", "巴黎")]


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_the_fit_is_least_squares(tiny, architecture):
    model = tiny(architecture)
    walks = pd.concat(ffnmem.walk_ffn(model, text, text, layer=1) for text in TEXTS).query("unit == 5")
    stage = {name: rows["value"].to_numpy() for name, rows in walks.groupby("stage")}
    inputs = [stage[name] for name in ("expansion", "gate") if name in stage]
    target = stage["activation"]
    weights, error, *_ = np.linalg.lstsq(np.column_stack([*inputs, np.ones_like(target)]), target)
    line = ffnmem.fit_linear(model, TEXTS, layers=1).iloc[5]
    np.testing.assert_allclose(
        line.iloc[2:], [*weights, 1 - error[0] / len(target) / target.var()], atol=1e-4
    )


@pytest.mark.parametrize(
    ("architecture", "up"),
    [
        ("gpt2", "mlp.c_fc"),
        ("llama", "mlp.up_proj"),
        ("gpt_neox", "mlp.dense_h_to_4h"),
        ("bert", "intermediate"),
    ],
)
def test_a_linear_ffn_is_one_matrix(tiny, oracle, architecture, up):
    model, judge = tiny(architecture), oracle(architecture)
    fit, before = ffnmem.fit_linear(model, TEXTS), ffnmem.score(model, FACTS)
    table = ffnmem.linearize(model, FACTS, [0, 2], fit=fit)

    seen = []
    matrices = {layer: collapse(model, fit, layer) for layer in (0, 2)}
    hooks = [("ffn", i, lambda _, i=i: seen[-1] @ matrices[i][0] + matrices[i][1]) for i in matrices]
    with ExitStack() as stack:
        for block in judge.blocks:
            stack.enter_context(
                block.get_submodule(up).register_forward_pre_hook(lambda _, x: seen.append(x[0]))
            )
        expected = torch.stack([judge.of(prompt, hooks) for prompt in encode(model, FACTS)])
    np.testing.assert_allclose(table["logprob_after"], expected, atol=1e-3)
    assert (table["logprob_after"] - table["logprob_before"]).abs().max() > 0.05
    pd.testing.assert_frame_equal(ffnmem.score(model, FACTS), before)
    pd.testing.assert_frame_equal(ffnmem.linearize(model, FACTS, [0, 2], corpus=TEXTS), table, atol=1e-4)


def test_a_row_does_not_depend_on_the_language_of_the_others(tiny):
    together, alone = (ffnmem.linearize(tiny("bert"), facts, 1) for facts in (FACTS, FACTS[1]))
    assert together["logprob_after"][1] == pytest.approx(alone["logprob_after"][0], abs=1e-4)


def test_mistakes_are_named(tiny):
    model = tiny("gpt2")
    fit = ffnmem.fit_linear(model, TEXTS, layers=0)
    for options, message in [
        ({"layers": [3]}, "from 0 to 2"),
        ({"layers": []}, "No layer"),
        ({"layers": 1, "fit": fit}, "lacks"),
        ({"fit": fit, "corpus": TEXTS}, "not both"),
        ({"fit": fit[["layer"]]}, "fit_linear"),
        ({"corpus": ["A"]}, "too little"),
    ]:
        with pytest.raises(ValueError, match=message):
            ffnmem.linearize(model, FACTS, **options)
