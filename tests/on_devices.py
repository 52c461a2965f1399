"""Every verb on a model that is spread over two simulated devices: `python -m tests.on_devices [NAME ...]`.

The verbs that the oracle judges must equal it, and the others must give what they give on the CPU.
With `--cuda` as the first argument, the model is on a real GPU instead.
"""

import os
import sys
import tempfile

import pandas as pd
import torch

import ffnmem
from ffnmem import Rewrite
from tests import every_verb, planted, planted_mixture, simulated_device, tiny
from tests.oracle import BLOCKS, Oracle, loader_for, path_in
from tests.oracle_case import FACT, TEXTS

# Between them: a norm after the FFN, a masked model, and a bf16 mixture with a dense first layer.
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
    neurons = ffnmem.attribute(model, FACT, top_k=4)
    yield ffnmem.against_chance(model, FACT, neurons)
    yield ffnmem.head_cards(model, ffnmem.attribute(model, FACT, unit="head", top_k=None), FACT)
    yield ffnmem.attribute(model, FACT, method="integrated_gradients", top_k=3)
    yield ffnmem.ablate(model, FACT, neurons, baseline="mean", corpus=TEXTS)
    yield ffnmem.trace(model, FACT, swap="Peru", method="gradient")
    yield ffnmem.knock_out(model, FACT, neurons, layers=model.n_layers - 1)
    yield ffnmem.neuron_cards(model, neurons, FACT, corpus=TEXTS, top_k=2).values
    if model.n_experts:
        yield ffnmem.experts(model, FACT)
        yield ffnmem.measure(model, FACT, [ffnmem.Scale(neurons, -9), ffnmem.HoldRouting()])
    if "dense" in model.refusals:
        return
    for method in ("memit", "neurons", "swap"):
        settings = {} if method == "swap" else {"steps": 2, "prefixes": 1}
        settings |= {} if method == "memit" else {"neurons": neurons}
        made = ffnmem.edit(model, Rewrite(FACT, "Rome"), method=method, corpus=TEXTS, **settings)
        yield ffnmem.evaluate_edit(model, made, Rewrite(FACT, "Rome"), corpus=TEXTS).prompts


def verdicts(model):
    """The same for the verbs that go far only on a fact that the model knows."""
    fact, controls = planted.FACTS[0], planted.FACTS
    for method in ("transplant", "knowledge_neurons"):
        yield ffnmem.locate(model, fact, method=method, k=2, controls=controls)
    yield ffnmem.verify(model, fact, controls=controls, k=4, samples=19).answers
    yield ffnmem.circuit(model, fact, controls=controls).edges.sort_values(
        ["source", "target"], ignore_index=True
    )


def main(names, cuda):
    with tempfile.TemporaryDirectory() as scratch:
        dtypes = {name: SAMPLE.get(name, torch.float32) for name in names or SAMPLE}
        folders = {name: tiny.save(name, f"{scratch}/{name}", dtype) for name, dtype in dtypes.items()}
        planted_mixture.save(folders.setdefault("planted", f"{scratch}/planted"), seed=12)
        verbs = {name: tables if name in dtypes else verdicts for name in folders}
        os.environ["FFNMEM_CACHE"] = f"{scratch}/cpu"
        expected = {
            name: list(verbs[name](ffnmem.load_model(folders[name], device="cpu"))) for name in folders
        }
        os.environ["FFNMEM_CACHE"] = f"{scratch}/simulated"
        if not cuda:
            simulated_device.install()
        for name, folder in folders.items():
            judge = Oracle(folder)
            model = ffnmem.load_model(
                folder, device="cuda" if cuda else spread(judge), dtype=dtypes.get(name)
            )
            assert {str(model.values(layer).device) for layer in (0, 1)} == (
                {"cuda:0"} if cuda else {"sim:0", "sim:1"}
            )
            assert model.refusals == ffnmem.load_model(folder, device="cpu").refusals, model.refusals
            errors = every_verb.errors(model, judge) if name in dtypes else {}
            assert all(error is None or error <= every_verb.TOLERANCE for error in errors.values()), errors
            for found, table in zip(verbs[name](model), expected[name], strict=True):
                pd.testing.assert_frame_equal(found, table, atol=every_verb.TOLERANCE, rtol=1e-3)
            print(f"{name}: every verb gives the same on {'CUDA' if cuda else 'two devices'}.", flush=True)


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--cuda"], "--cuda" in sys.argv)
