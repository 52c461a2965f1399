import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ffnmem
from ffnmem.model.prompts import Passage


def stages(table):
    last = table[table["position"] == table["position"].max()]
    return {stage: torch.tensor(rows["value"].to_numpy()).float() for stage, rows in last.groupby("stage")}


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "gemma2", "bloom", "bert"])
def test_each_stage_follows_from_the_one_before(tiny, oracle, architecture):
    judge = oracle(architecture)
    table = ffnmem.walk_ffn(tiny(architecture), "我爱[[法国]]的首都", layer=1)
    found, position = stages(table), table["position"].max()
    assert table["token"].iloc[-1].endswith("国")
    passage = Passage(ids=judge.tokenizer("我爱法国的首都").input_ids, tokens=(), answer=(0,), targets=(0,))
    last = "output" if judge.masked else "sum"
    for stage, site in (("activation", "neurons"), ("contraction", "ffn"), (last, "residual")):
        np.testing.assert_allclose(found[stage], judge.read(passage, site)[0][1, position], atol=1e-4)
    written = found.get("normalised", found["contraction"])
    np.testing.assert_allclose(found["stream"] + written, found["sum"], atol=1e-4)
    nonlinearity = F.silu if architecture == "llama" else F.gelu
    gated = (
        nonlinearity(found["gate"]) * found["expansion"] if "gate" in found else F.gelu(found["expansion"])
    )
    np.testing.assert_allclose(found["activation"], gated, atol=5e-3)


def test_a_word_is_taken_whole_and_at_its_last_mention(tiny):
    table = ffnmem.walk_ffn(tiny("bert"), "France is France is island", "is")
    assert set(table["position"]) == {4}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("France", {}, "marks no word"),
        ("France", {"word": "Peru"}, "is not in"),
        ("France", {"word": ""}, "blank"),
        ("[[a]] [[b]]", {}, "marks 2"),
        ("a [[𠮷]]", {}, "vocabulary"),
        ("[[a]]" + " a" * 200, {}, "past the limit"),
        ("[[a]]", {"layer": 3}, "from 0 to 2"),
    ],
)
def test_mistakes_are_named(tiny, text, options, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.walk_ffn(tiny("bert"), text, **options)
