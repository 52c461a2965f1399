"""Every verb on a model that is spread over two simulated devices: `python -m tests.on_devices [NAME ...]`.

The verbs that the oracle judges must equal it, and the others must give what they give on the CPU.
"""

import sys
import tempfile

import pandas as pd
import torch

import ffnmem
from ffnmem import Rewrite
from tests import every_verb, simulated_device, tiny
from tests.every_verb import FACT, TEXTS
from tests.oracle import BLOCKS, Oracle, loader_for, path_in

# Between them: a norm after the FFN, a masked model, and a mixture with a dense first layer in half precision.
SAMPLE = {"gemma2": torch.float32, "bert": torch.float32, "glm4_moe": torch.bfloat16}


def spread(judge):
    """The first block goes on one device, and the rest on the other, with the head unless it is tied."""
    plain, blocks = (
        loader_for(judge.model.config).from_config(judge.model.config),
        path_in(judge.model, BLOCKS),
    )
    devices = {f"{blocks}.{layer}": f"sim:{min(layer, 1)}" for layer in range(len(judge.blocks))}
    tied, far = plain.config.tie_word_embeddings, False
    for name, module in plain.named_modules():
        far |= name == blocks
        if not name.startswith(blocks) and [
            *module.parameters(recurse=False),
            *module.buffers(recurse=False),
        ]:
            devices[name] = f"sim:{int(far and not tied)}"
    return devices


def tables(model):
    """The results of the verbs that the oracle doesn't judge."""
    facts = ffnmem.load_facts("bundled", language="en", relations="capital")[:12]
    neurons = ffnmem.attribute(model, FACT, top_k=4)
    yield ffnmem.locate(model, facts[:1], k=4)
    yield ffnmem.verify(model, facts[:1]).labels
    yield ffnmem.knows(model, facts[:2])
    yield ffnmem.against_chance(model, FACT)
    yield ffnmem.attribute(model, FACT, method="integrated_gradients", top_k=3)
    yield ffnmem.ablate(model, FACT, neurons, baseline="mean", corpus=TEXTS)
    yield ffnmem.trace(model, FACT, swap="Peru", method="gradient")
    yield ffnmem.knock_out(model, FACT, neurons)
    yield ffnmem.neuron_cards(model, neurons, FACT, corpus=TEXTS, top_k=2).values
    if model.n_experts:
        yield ffnmem.experts(model, FACT)
        yield ffnmem.measure(model, FACT, [ffnmem.Scale(neurons, -9), ffnmem.HoldRouting()])
        return
    for method in ("memit", "neurons", "swap"):
        settings = {} if method == "swap" else {"steps": 2, "prefixes": 1}
        settings |= {} if method == "memit" else {"neurons": neurons}
        made = ffnmem.edit(model, Rewrite(FACT, "Rome"), method=method, corpus=TEXTS, **settings)
        yield ffnmem.evaluate_edit(model, made, Rewrite(FACT, "Rome"), corpus=TEXTS).prompts


def main(names):
    with tempfile.TemporaryDirectory() as scratch:
        dtypes = {name: SAMPLE.get(name, torch.float32) for name in names or SAMPLE}
        folders = {name: tiny.save(name, f"{scratch}/{name}", dtype) for name, dtype in dtypes.items()}
        expected = {name: list(tables(ffnmem.load_model(folder))) for name, folder in folders.items()}
        simulated_device.install()
        for name, folder in folders.items():
            judge = Oracle(folder)
            model = ffnmem.load_model(folder, device=spread(judge), dtype=dtypes[name])
            assert {str(model.values(layer).device) for layer in (0, 1)} == {"sim:0", "sim:1"}
            errors = [error for error in every_verb.errors(model, judge).values() if error is not None]
            assert all(error <= every_verb.TOLERANCE for error in errors), errors
            for found, table in zip(tables(model), expected[name], strict=True):
                pd.testing.assert_frame_equal(found, table, atol=every_verb.TOLERANCE, rtol=1e-3)
            print(
                f"{name}: every verb runs on two devices, within {max(errors):.0e} of the oracle.", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1:])
