import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ffnmem
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.memories import corpus_scan
from ffnmem.memories.top_k import BLOCK, Leaders
from ffnmem.model.prompts import Passage
from tests.tiny import CONTEXT

TEXTS = [text[: 12 + 2 * number].strip() for number, text in enumerate(bundled_corpus()[:14])] + ["A", "法国"]


def brute_force(oracle, texts):
    """Every ordinary token's text number, position and characters, and its (layer, neuron) activations."""
    rows, activations = [], []
    for number, text in enumerate(texts):
        encoded = oracle.tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True)
        ids = tuple(encoded.input_ids)
        values = oracle.read(Passage(ids=ids, tokens=(), answer=(0,), targets=(0,)))[0]
        own = [i for i, special in enumerate(encoded.special_tokens_mask) if not special]
        for position, i in enumerate(own):
            if i or oracle.masked:
                rows.append((number, position, text[slice(*encoded.offset_mapping[i])]))
                activations.append(values[:, i].flatten())
    return pd.DataFrame(rows, columns=["text", "position", "token"]), torch.stack(activations).numpy()


@pytest.mark.parametrize("architecture", ["gpt2", "bert", "llama", "bloom"])
@pytest.mark.parametrize(("tokens", "memory"), [(32_768, 2**30), (70, 2**30), (200, 1)])
def test_triggers_equal_brute_force_whatever_the_batching(
    tiny, oracle, monkeypatch, architecture, tokens, memory
):
    model = tiny(architecture)
    monkeypatch.setattr(corpus_scan, "TOKENS", tokens)
    monkeypatch.setattr(model, "memory", memory)
    table = ffnmem.find_triggers(model, None, iter(TEXTS), top_k=4)
    places, values = brute_force(oracle(architecture), TEXTS)

    row = pd.MultiIndex.from_frame(places[["text", "position"]]).get_indexer(
        table[["text", "position"]].apply(tuple, axis=1)
    )
    column = table["layer"] * model.n_neurons + table["neuron"]
    np.testing.assert_allclose(table["activation"], -np.sort(-values, 0)[:4].T.ravel(), atol=1e-4)
    np.testing.assert_allclose(table["activation"], values[row, column], atol=1e-4)
    assert not table.duplicated(["layer", "neuron", "text", "position"]).any()
    assert list(table["token"]) == list(places["token"][row])
    assert list(table["rank"]) == [1, 2, 3, 4] * values.shape[1]
    np.testing.assert_allclose(table["mean"], values.mean(0)[column], atol=1e-5)
    np.testing.assert_allclose(table["firing_rate"], (values > 0).mean(0)[column], atol=1.1 / len(values))
    for trigger in table.itertuples():
        assert trigger.context in TEXTS[trigger.text]
        assert trigger.context[trigger.start : trigger.end] == trigger.token


@settings(max_examples=40)
@given(st.integers(0, 1000), st.integers(1, 6), st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_leaders_break_ties_by_place_in_any_order_of_arrival(seed, top_k, blocks):
    rng = np.random.default_rng(seed)
    count = BLOCK * sum(blocks)
    values = (rng.integers(-3, 3, (count, 5)) * [1, 0, -0.5, 1e-30, 1e30]).astype(np.float32)
    leaders = Leaders(torch.full((5,), -torch.inf), top_k)
    for places in torch.from_numpy(rng.permutation(count)).split([BLOCK * size for size in blocks]):
        leaders.add(torch.from_numpy(values)[places], places.int())
    np.testing.assert_array_equal(leaders.settle()[1], np.argsort(-values, axis=0, kind="stable")[:top_k].T)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
@pytest.mark.parametrize("tokens", [32_768, 10])
def test_equal_texts_tie_whatever_their_rounding(tiny, monkeypatch, architecture, tokens):
    model, generator = tiny(architecture), torch.Generator().manual_seed(0)
    monkeypatch.setattr(corpus_scan, "TOKENS", tokens)
    with model.network.hooks([("up", 0, lambda x: x + 1e-6 * torch.randn(x.shape, generator=generator))]):
        table = ffnmem.find_triggers(model, None, ["The capital of France"] * 6, top_k=4)
    assert list(table["text"]) == [0, 1, 2, 3] * 3 * 48


def test_a_silent_neuron_is_dead_and_its_ties_go_to_the_earliest_tokens(tiny, monkeypatch):
    model = tiny("gpt2")
    monkeypatch.setattr(corpus_scan, "TOKENS", 60)
    with model.network.hooks([("neurons", 1, lambda x: x * (torch.arange(x.shape[-1]) != 7))]):
        table = ffnmem.find_triggers(model, [(1, 7), (1, 8)], TEXTS, top_k=3)
    assert list(table["dead"]) == [True] * 3 + [False] * 3
    assert table[["text", "position"]][:3].to_numpy().tolist() == [[0, 1], [0, 2], [0, 3]]


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "roberta"])
def test_a_text_past_the_context_is_read_to_its_end_and_each_token_once(tiny, monkeypatch, architecture):
    model, text = tiny(architecture), " ".join(bundled_corpus("en")[:4])
    monkeypatch.setattr(corpus_scan, "TOKENS", 200)
    count = len(model.vocabulary.split(text)[0])
    assert count > 3 * CONTEXT
    table = ffnmem.find_triggers(model, [(1, 1)], ["x", text], top_k=1000).query("text == 1")
    assert sorted(table["position"]) == list(range(architecture == "gpt2", count))


def test_some_neurons_in_the_order_given_and_their_lowest_activations(tiny, oracle):
    pairs = [(2, 5), (0, 40), (2, 1)]
    table = ffnmem.find_triggers(tiny("llama"), pairs, TEXTS, top_k=2, lowest=True, threshold=0.1)
    values = brute_force(oracle("llama"), TEXTS)[1][:, [48 * layer + neuron for layer, neuron in pairs]]
    assert list(zip(table["layer"], table["neuron"], strict=True))[::2] == pairs
    np.testing.assert_allclose(table["activation"], np.sort(values, 0)[:2].T.ravel(), atol=1e-4)
    np.testing.assert_allclose(table["firing_rate"][::2], (values < -0.1).mean(0))


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_shading_cuts_the_context_at_its_tokens(tiny, architecture):
    table = ffnmem.find_triggers(
        tiny(architecture), [(0, 3), (2, 9)], [*TEXTS, "𠮷野家"], top_k=40, shading=True
    )
    for trigger in table.itertuples():
        assert "".join(trigger.pieces) == trigger.context
        piece = np.searchsorted(np.cumsum([len(piece) for piece in trigger.pieces]), trigger.end)
        assert trigger.activations[piece] >= trigger.activation
        assert trigger.rank > 1 or max(trigger.activations) == trigger.activation


@pytest.mark.parametrize("shading", [False, True])
def test_a_run_merges_its_chunks_and_resumes(tiny, tmp_path, shading):
    model, options = tiny("gpt2"), {"top_k": 3, "shading": shading}
    pairs, texts = [(0, 1), (2, 4), (1, 30)], ["A", *TEXTS]
    direct = ffnmem.find_triggers(model, pairs, texts, **options)
    for _ in range(2):
        chunked = ffnmem.Run(tmp_path).table("triggers", ffnmem.find_triggers, model, pairs, texts, **options)
        pd.testing.assert_frame_equal(chunked, direct, atol=1e-4)
    assert len(list(tmp_path.glob("chunks/*/*.zip"))) > 1


def test_what_is_remembered_does_not_grow_with_the_corpus(tiny, monkeypatch):
    monkeypatch.setattr(corpus_scan, "TOKENS", 200)
    part = ffnmem.find_triggers.splitting.part
    tally = part(tiny("gpt2"), [(0, 1)], TEXTS * 3, top_k=2, threshold=0, lowest=False, shading=False)
    assert (len(tally.best), len(tally.places), tally.texts) == (2, 2, 3 * len(TEXTS))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([], TEXTS), {}, "No neurons"),
        (([(3, 0)], TEXTS), {}, "out of range"),
        ((None, ["A"]), {}, "no token"),
        ((None, [" "]), {}, "no text"),
        ((None, TEXTS), {"top_k": 0}, "top_k"),
        ((None, TEXTS), {"top_k": 10**7}, "limit"),
        ((None, TEXTS), {"threshold": "high"}, "threshold"),
    ],
)
def test_mistakes_are_named(tiny, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.find_triggers(tiny("gpt2"), *arguments, **options)
