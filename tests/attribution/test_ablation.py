import numpy as np
import pytest

import ffnmem
from ffnmem.attribution import ablation, verified
from ffnmem.model.prompts import encode
from tests.attribution.cases import ATS, FACTS, every_architecture
from tests.oracle import scaled

PAIRS = [(0, 5), (0, 47), (1, 11), (2, 0), (2, 30)]


@every_architecture
@pytest.mark.parametrize("method", ["ablation", "verified"])
def test_scores_are_the_oracles_falls(architecture, method, tiny, oracle):
    model, judge = tiny(architecture), oracle(architecture)
    prompts = {prompt.fact.id: prompt for prompt in encode(model, FACTS)}
    clean = {name: judge.of(prompt) for name, prompt in prompts.items()}
    for at in ATS:
        for apart in (False, True):
            table = ffnmem.attribute(model, FACTS, method=method, at=at, by_position=apart, neurons=PAIRS)
            for row in table.groupby("fact").nth([0, -1]).itertuples():
                prompt = prompts[row.fact]
                hooks = scaled([(row.layer, row.neuron)], [row.position] if apart else prompt.positions(at))
                assert row.score == pytest.approx(
                    (clean[row.fact] - judge.of(prompt, hooks)).item(), abs=2e-4
                )


def test_scores_survive_being_cut_into_several_runs(tiny, monkeypatch):
    whole = ffnmem.attribute(tiny("gpt2"), FACTS, method="ablation", neurons=PAIRS)
    monkeypatch.setattr(ablation, "_VARIANTS_AT_A_TIME", 5)
    cut = ffnmem.attribute(tiny("gpt2"), FACTS, method="ablation", neurons=PAIRS)
    assert np.allclose(cut["score"], whole["score"], atol=1e-4)


def test_verified_finds_the_exact_top_among_a_few_candidates(tiny, monkeypatch):
    monkeypatch.setattr(verified, "FEWEST_CANDIDATES", 20)
    found, exact = (
        ffnmem.attribute(tiny("bert"), FACTS, method=m, top_k=3) for m in ("verified", "ablation")
    )
    assert found[["layer", "neuron"]].equals(exact[["layer", "neuron"]])
    assert not np.allclose(found["estimate"], found["score"], rtol=0.01)


def test_verified_finds_a_neuron_that_the_gradient_misses(real):
    model, fact = (
        real("openai-community/gpt2"),
        ffnmem.Fact("Austria is located on the continent of", "Europe"),
    )
    best = ffnmem.attribute(model, fact, top_k=1).iloc[0]
    assert best["score"] > 1
    assert best["estimate"] < 0.01
