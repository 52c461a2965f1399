"""`Steer` equals a hook that adds the vector in plain transformers."""

import pytest
import torch

import ffnmem
from ffnmem import Fact, Steer

FACT = Fact("The capital of France is", "Paris", subject="France")


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "bert"])
@pytest.mark.parametrize("site", ["channels", "attention", "neurons", "ffn", "residual"])
def test_steering_equals_the_oracle(tiny, oracle, architecture, site):
    model, judge = tiny(architecture), oracle(architecture)
    (prompt,) = ffnmem.tokenize(model, FACT)
    width = ffnmem.hidden_states(model, prompt, site)[0].shape[-1]
    vector = 3 * torch.randn(width, generator=torch.Generator().manual_seed(0))
    rows = torch.tensor([at in prompt.subject for at in range(len(prompt))])[:, None]
    expected = judge.of(prompt, [(site, 0, lambda x: x + rows * vector)]).item()
    assert expected != pytest.approx(judge.of(prompt).item(), abs=1e-3)

    steer = Steer(vector, layer=0, site=site, at="subject")
    assert ffnmem.measure(model, FACT, steer)["logprob_after"][0] == pytest.approx(expected, abs=2e-4)
    with ffnmem.applied(model, steer):
        assert ffnmem.score(model, FACT)["logprob"][0] == pytest.approx(expected, abs=2e-4)


def test_generation_is_steered_at_the_new_tokens_too(tiny, oracle):
    model, judge = tiny("gpt2"), oracle("gpt2")
    vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(0))
    ids = judge.tokenizer(FACT.prompt).input_ids
    for _ in range(3):
        ids.append(judge.log_probs(ids, [-1], [("residual", 0, vector.add)]).argmax().item())
    after = ffnmem.generate(model, FACT.prompt, Steer(vector, layer=0), max_tokens=3)["after"][0]
    assert after.strip() == model.vocabulary.text(ids[-3:]).strip()


def test_the_vector_is_part_of_the_value_and_of_cache_keys(tiny):
    model, keys = tiny("gpt2"), set()
    steers = [Steer(torch.full([model.d_model], size), layer=0) for size in (1.0, 1.0, 2.0)]
    for steer in steers:
        with ffnmem.applied(model, steer):
            keys.add(model.fingerprint())
    assert len(keys) == len(set(steers)) == 2


@pytest.mark.parametrize(
    ("vector", "options", "message"),
    [
        ("up", {}, "must hold numbers"),
        ([float("nan")], {}, "finite"),
        ([1.0], {}, "and the vector 1"),
        ([1.0], {"layer": 99}, "A layer must"),
        ([1.0], {"site": "gate"}, "no gate"),
        ([1.0], {"site": "middle"}, "Unknown site"),
    ],
)
def test_mistakes_are_named(tiny, vector, options, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.measure(tiny("gpt2"), FACT, Steer(vector, **{"layer": 0} | options))
