import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from tests.oracle import scaled
from tests.tiny import ARCHITECTURES

FRANCE = Fact("The capital of France is", "Paris", subject="France", paraphrases=["[X] has its capital at"])
JAPAN = Fact("日本的首都是", "东京", subject="日本")
PAIRS = [(0, 3), (1, 7), (1, 8), (2, 40)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("at", ["answer", "subject", "subject_last", "all"])
def test_ablate_and_amplify_equal_the_oracle(tiny, oracle, architecture, at):
    model, judge, facts = tiny(architecture), oracle(architecture), [FRANCE, JAPAN]
    zeroed, tripled = (
        ffnmem.ablate(model, facts, PAIRS, at=at),
        ffnmem.amplify(model, facts, PAIRS, at=at, factor=3),
    )
    assert list(zeroed.prompt) == [*FRANCE.prompts, *JAPAN.prompts]
    for row, prompt in enumerate(encode(model, facts)):
        assert zeroed.logprob_before[row] == pytest.approx(judge.of(prompt).item(), abs=1e-4)
        for table, factor in ((zeroed, 0), (tripled, 3)):
            hooks = scaled(PAIRS, prompt.positions(at), factor)
            assert table.logprob_after[row] == pytest.approx(judge.of(prompt, hooks).item(), abs=1e-4)
            ids, ranks = list(prompt.ids), []
            for position, target in zip(prompt.answer, prompt.targets, strict=True):
                (log_probs,) = judge.log_probs(ids, [position], hooks)
                ranks.append(1 + (log_probs > log_probs[target]).sum())
                if model.masked:
                    ids[position] = target
            assert table.rank_after[row] == max(ranks)


def test_zeroing_everywhere_equals_zeroing_the_value(tiny, tiny_folder):
    model = ffnmem.load_model(tiny_folder("gemma2"))
    for layer, neuron in PAIRS:
        model.values(layer)[neuron] = 0
    expected = ffnmem.ablate(tiny("gemma2"), FRANCE, PAIRS).logprob_after
    assert list(ffnmem.score(model, FRANCE).logprob) == pytest.approx(list(expected), abs=1e-4)


def test_the_mean_baseline_is_the_mean_over_the_corpus(tiny, oracle):
    model, judge, corpus = (
        tiny("gpt2"),
        oracle("gpt2"),
        ["Rivers run to the sea.", "Bread needs time to rise well."],
    )
    seen = [[] for _ in range(model.n_layers)]
    hooks = [
        ("neurons", layer, lambda x, own=own: own.append(x[0, 1:]) or x) for layer, own in enumerate(seen)
    ]
    for text in corpus:
        judge.log_probs(judge.tokenizer(text).input_ids, [0], hooks)
    means, prompt = torch.stack([torch.cat(own).mean(0) for own in seen]), encode(model, JAPAN)[0]
    expected = judge.of(prompt, scaled(PAIRS, prompt.positions("all"), shift=means)).item()
    found = ffnmem.ablate(model, JAPAN, PAIRS, baseline="mean", corpus=corpus).logprob_after[0]
    assert found == pytest.approx(expected, abs=1e-4)
    alone, together = (
        ffnmem.ablate(model, facts, PAIRS, baseline="mean") for facts in ([JAPAN], [JAPAN, FRANCE])
    )
    assert alone.logprob_after[0] == pytest.approx(together.logprob_after[0], abs=1e-4)


def test_a_table_of_several_facts_gives_each_its_own_rows(tiny):
    model = tiny("bert")
    table = pd.DataFrame({"fact": [FRANCE.id, JAPAN.id, JAPAN.id], "layer": [0, 1, 1], "neuron": [3, 7, 7]})
    found = ffnmem.amplify(model, [FRANCE, JAPAN], table).logprob_after
    expected = [
        *ffnmem.amplify(model, FRANCE, [(0, 3)]).logprob_after,
        *ffnmem.amplify(model, JAPAN, [(1, 7)]).logprob_after,
    ]
    assert list(found) == pytest.approx(expected, abs=1e-5)
    assert len(ffnmem.ablate(model, FRANCE, table[1:])) == 2
    with pytest.raises(ValueError, match="no rows for 'a → b'"):
        ffnmem.ablate(model, Fact("a", "b"), table)


@pytest.mark.parametrize(
    ("neurons", "options", "cause"),
    [
        ([(3, 0)], {}, "Layer 3 is out of range.*0 to 2"),
        ([(0, -1)], {}, "Neuron -1 is out of range.*0 to 47"),
        ([(0, 1.5)], {}, "whole numbers"),
        ([0, 1], {}, "pairs"),
        (pd.DataFrame({"layer": [0]}), {}, "columns layer and neuron"),
        (PAIRS, {"at": "end"}, "subject_last"),
        (PAIRS, {"baseline": "median"}, "zero, mean"),
    ],
)
def test_bad_input_names_its_cause(tiny, neurons, options, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.ablate(tiny("gpt2"), FRANCE, neurons, **options)


def test_of_tied_tokens_only_the_predicted_one_is_correct(tiny_folder):
    model = ffnmem.load_model(tiny_folder("llama"))
    model.bridge.unembed.original_component.weight.detach().zero_()
    assert not ffnmem.score(model, JAPAN).correct[0]
