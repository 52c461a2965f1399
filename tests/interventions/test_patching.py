from dataclasses import replace

import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from tests.oracle import scaled

TARGET = Fact("The capital of Peru is", "Lima", subject="Peru")
SOURCE = Fact("We know that the capital of South Korea is", "Seoul", subject="South Korea")
PAIRS = [(layer, neuron) for layer in (0, 1) for neuron in range(0, 48, 5)]


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "bert"])
@pytest.mark.parametrize("at", ["answer", "subject_last"])
def test_patching_between_unequal_prompts_equals_the_oracle(tiny, oracle, architecture, at):
    model, judge = tiny(architecture), oracle(architecture)
    target, source, crossed = encode(model, [TARGET, SOURCE, replace(TARGET, answer=SOURCE.answer)])
    row = ffnmem.patch(model, TARGET, SOURCE, PAIRS, at=at).iloc[0]
    for prompt, column in ((target, "prob"), (crossed, "source_prob")):
        into, out_of = prompt.positions(at), source.positions(at)
        shift = judge.read(source)[0][:, [out_of[min(n, len(out_of) - 1)] for n in range(len(into))]]
        for when, hooks in (("before", []), ("after", scaled(PAIRS, into, shift=shift))):
            assert row[f"{column}_{when}"] == pytest.approx(
                judge.of(prompt, hooks).exp().item(), rel=1e-3, abs=0
            )


@pytest.mark.parametrize("at", ["answer", "subject", "all"])
def test_a_fact_patched_into_itself_is_unchanged(tiny, at):
    fact = replace(SOURCE, paraphrases=["[Y] is the capital of [X]."])
    table = ffnmem.patch(tiny("roberta"), fact, fact, PAIRS, at=at)
    assert list(table.logprob_after) == pytest.approx(list(table.logprob_before), abs=1e-4)
