from contextlib import ExitStack
from dataclasses import replace

import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from tests import planted
from tests.oracle import scaled
from tests.tiny import ARCHITECTURES

FACT = Fact("In Peru they speak", "Spanish and Quechua", subject="Peru")
NEURONS = [(0, 1), (1, 2), (2, 3), (2, 40)]


def blocking(oracle, layers, readers, sources, length):
    """Block attention in a plain model, through the mask that each block is given."""
    blocked = torch.zeros(length, length)
    blocked[torch.tensor(readers)[:, None], torch.tensor(sources)] = -1e30
    blocked = blocked.fill_diagonal_(0)[None, None]

    def block(_module, args, kwargs):
        place = 2 if oracle.model.config.model_type == "gpt2" else 1
        if "attention_mask" in kwargs:
            return args, kwargs | {"attention_mask": kwargs["attention_mask"] + blocked}
        return (
            *args[:place],
            blocked + (0 if args[place] is None else args[place]),
            *args[place + 1 :],
        ), kwargs

    stack = ExitStack()
    for layer in layers:
        stack.enter_context(oracle.blocks[layer].register_forward_pre_hook(block, with_kwargs=True))
    return stack


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_column_equals_a_plain_model_with_a_changed_mask(tiny, oracle, architecture):
    plain, prompt = oracle(architecture), encode(tiny(architecture), FACT)[0]
    table = ffnmem.knock_out(tiny(architecture), FACT, NEURONS, window=2)
    assert table[["layer", "first_layer", "last_layer"]].to_numpy().tolist() == [
        [0, 0, 0],
        [1, 0, 1],
        [2, 1, 2],
    ]
    assert (table["logprob_after"] - table["logprob_before"]).abs().max() > 0.01
    answer = list(prompt.answer)
    free = plain.read(prompt)[0][:, answer]
    for row in table.itertuples():
        with blocking(plain, range(row.first_layer, row.last_layer + 1), answer, prompt.subject, len(prompt)):
            after, blocked = plain.of(prompt), plain.read(prompt)[0][:, answer]
            rescued = plain.of(prompt, scaled(NEURONS, answer, shift=free))
        silenced = plain.of(prompt, scaled(NEURONS, answer, shift=blocked))
        found = torch.tensor(
            [row.prob_before, row.prob_after, row.prob_rescued, row.prob_silenced], dtype=float
        )
        expected = torch.stack([plain.of(prompt), after, rescued, silenced])
        assert found.log().tolist() == pytest.approx(expected.tolist(), abs=2e-4)
        was, now = (torch.stack([x[layer, :, n] for layer, n in NEURONS]) for x in (free, blocked))
        assert row.firing == pytest.approx(float((was.sign() * now).sum() / was.abs().sum()), abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_blocked_attention_weights_are_zero(tiny, architecture):
    """Blocked from every position, the subject is a column of zeros but for its own diagonal."""
    model = replace(tiny(architecture), shares_prefix=False)
    prompt, seen = encode(model, FACT)[0], []
    subject = prompt.subject[-1]
    with model.bridge.blocks[1].attn.hook_pattern.register_forward_hook(lambda _, __, x: seen.append(x)):
        ffnmem.knock_out(model, FACT, at="all", sources="subject_last", layers=1)
    free, blocked = (x.reshape(-1, len(prompt), len(prompt)) for x in (seen[0], seen[-1]))
    assert (free[:, subject + 1, subject] > 0).all()
    assert blocked[:, :, subject].sum(0).nonzero().flatten().tolist() == [subject]
    torch.testing.assert_close(blocked.sum(-1), torch.ones(blocked.shape[:2]))


def test_the_planted_fact_is_lost_only_where_attention_moves_it(tmp_path):
    model = ffnmem.load_model(planted.save(tmp_path))
    table = ffnmem.knock_out(model, planted.FACTS[:3], window=1)
    kept = (table["prob_after"] / table["prob_before"]).groupby(table["layer"]).mean()
    assert kept[planted.MOVING_LAYER] < 0.5
    assert kept.drop(planted.MOVING_LAYER).min() > 0.9


def test_positions_by_name_and_by_number_agree_whatever_the_batch(tiny):
    model = tiny("llama")
    prompt = encode(model, FACT)[0]
    others = (p for p in range(len(prompt)) if p not in prompt.subject)
    numbered = ffnmem.knock_out(model, FACT, NEURONS, at=others, sources=prompt.subject)
    facts = [Fact("法国的首都是", "巴黎", subject="法国"), FACT]
    named = ffnmem.knock_out(replace(model, memory=200_000), facts, NEURONS, at="others")
    pd.testing.assert_frame_equal(named[3:].reset_index(drop=True), numbered, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("fact", "options", "message"),
    [
        (Fact("A", "b"), {}, "needs a subject"),
        (FACT, {"layers": 3}, "from 0 to 2"),
        (FACT, {"layers": []}, "No layer"),
        (FACT, {"layers": 1, "window": 2}, "not both"),
        (FACT, {"at": "first"}, "Unknown at"),
        (FACT, {"sources": [99]}, "position of 'In Peru"),
        (FACT, {"neurons": [(0, 999)]}, "out of range"),
    ],
)
def test_mistakes_are_named(tiny, fact, options, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.knock_out(tiny("gpt2"), fact, **options)
