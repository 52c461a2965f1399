"""Cached, padded generation writes what whole passes of plain `transformers` would."""

import pytest
import torch

from ffnmem.engine import decoding
from ffnmem.model.prompts import Passage
from tests.tiny import ARCHITECTURES, CONTEXT, MASKED

OPENINGS = [[5, 80, 300, 41, 9, 700], [77], [410, 12]]


def continuations(model, openings, length, seed=None):
    passages = [Passage(ids=tuple(ids), tokens=()) for ids in openings]
    return decoding.continuations(model, passages, length, seed=seed)


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in MASKED])
def test_the_likeliest_tokens_are_those_of_whole_passes(tiny, oracle, architecture):
    model = tiny(architecture)
    for opening, written in zip(OPENINGS, continuations(model, OPENINGS, 6), strict=True):
        ids = opening + written
        log_probs = oracle(architecture).log_probs(ids, range(len(opening) - 1, len(ids)))
        expected = log_probs[:, : len(model.vocabulary.tokenizer)].argmax(1).tolist()
        assert written == expected[:-1]
        assert len(written) == 6 or expected[-1] == model.vocabulary.tokenizer.eos_token_id


def test_samples_follow_the_model_and_the_seed_alone(tiny, oracle):
    model, state = tiny("gpt2"), torch.get_rng_state()
    drawn = continuations(model, [[77]] * 3000, 1, seed=0)
    probs = oracle("gpt2").log_probs([77], [0])[0].exp()
    likely = probs.topk(50)
    share = sum(bool(text) and text[0] in likely.indices for text in drawn) / len(drawn)
    assert share == pytest.approx(likely.values.sum().item(), abs=0.03)
    assert (
        continuations(model, [[77]] * 9, 1, seed=0)
        == drawn[:9]
        != continuations(model, [[77]] * 9, 1, seed=1)
    )
    assert torch.equal(state, torch.get_rng_state())


def test_text_stops_at_the_context_length(tiny):
    assert len(continuations(tiny("gpt2"), [[77] * (CONTEXT - 2)], 10)[0]) == 3
