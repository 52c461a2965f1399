import numpy as np
import pytest

import ffnmem

FACT = ffnmem.Fact("The capital of France is", "Paris")
TEXTS = ["The capital of Peru is Lima.", "In Spain the food is good.", "Japan is far.", "It is here."]


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_bfloat16_reads_nearly_as_float32_does(tiny, tiny_folder, architecture):
    def readings(model):
        cards = ffnmem.neuron_cards(model, [(0, 1), (1, 2)], FACT, corpus=TEXTS, top_k=2)
        return [
            cards.triggers["activation"],
            cards.values["logit"],
            ffnmem.logit_lens(model, FACT)["logprob"],
            ffnmem.walk_ffn(model, TEXTS[0], "is", layer=0)["value"],
            ffnmem.contrast(model, TEXTS[:2], TEXTS[2:], word="is", top_k=5)["score"].abs(),
            ffnmem.linearize(model, FACT, 2, corpus=TEXTS)["logprob_after"],
        ]

    halved = ffnmem.load_model(tiny_folder(architecture), dtype="bfloat16", device="cpu")
    for found, expected in zip(readings(halved), readings(tiny(architecture)), strict=True):
        assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
