import numpy as np
import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode

FACTS = [
    Fact("Far from here the capital of Peru is", "Lima"),
    Fact("法国的首都是", "巴黎", paraphrases=["法国首都："]),
]


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "gemma2", "bloom", "bert", "roberta"])
def test_each_row_is_the_answer_of_the_model_cut_short_there(tiny, oracle, architecture):
    model, judge = tiny(architecture), oracle(architecture)
    table = ffnmem.logit_lens(model, FACTS)
    scores = ffnmem.score(model, FACTS)
    np.testing.assert_allclose(table["logprob"][5::6], scores["logprob"], atol=1e-3)
    if not model.masked:  # `score` ranks a masked model's later tokens with the earlier ones filled in.
        assert list(table["rank"][5::6]) == list(scores["rank"])
    assert list(table["prompt"][::6]) == list(scores["prompt"])
    np.testing.assert_allclose(table["gain"][1:6], np.diff(table["logprob"][:6]))

    prompt = encode(model, FACTS)[0]
    for row in table[:6].itertuples():
        seen = []
        if row.site == "attention" and judge.masked:
            with judge.blocks[row.layer].intermediate.register_forward_pre_hook(
                lambda _, x, s=seen: s.append(x[0])
            ):
                judge.of(prompt)
        else:
            silenced = [("ffn", row.layer, lambda x: 0 * x)] if row.site == "attention" else []
            seen.append(judge.read(prompt, "residual", silenced)[0][row.layer][None])
        expected = judge.of(prompt, [("residual", 2, lambda x, s=seen: s[0])])
        assert row.logprob == pytest.approx(expected.item(), abs=1e-3)
