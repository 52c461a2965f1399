import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge

import ffnmem
from ffnmem import Fact
from ffnmem.model import network
from tests.tiny import ARCHITECTURES

FACT = Fact("The capital of France is", "Paris", subject="France")


def logprob(model):
    return ffnmem.score(model, FACT).logprob[0]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("gpt2"), tmp_path / "model")


def test_a_bridge_gives_the_same_numbers_and_no_bos(tiny, folder):
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu").train()
    model = ffnmem.load_model(bridge)
    assert (model.bridge, model.n_layers, model.n_neurons, model.name) == (bridge, 3, 48, "model")
    assert logprob(model) == pytest.approx(logprob(tiny("gpt2")), abs=1e-5)
    assert bridge.original_model.training


@pytest.mark.parametrize("dtype", ["bf16", torch.float16])
@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_half_precision(tiny, tiny_folder, architecture, dtype):
    model = ffnmem.load_model(tiny_folder(architecture), dtype=dtype)
    assert model.dtype.itemsize == 2
    assert logprob(model) == pytest.approx(logprob(tiny(architecture)), rel=0.03)
    assert ffnmem.attribute(model, FACT, at="all", top_k=3).score.gt(0).all()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_export_is_the_same_model(tiny, architecture, tmp_path):
    model = tiny(architecture)
    model.export(tmp_path)
    again = ffnmem.load_model(tmp_path)
    assert again.fingerprint() == model.fingerprint()
    again.values(1)[0, 0] += 1
    assert again.fingerprint() != model.fingerprint()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_one_line(folder, name):
    (folder / name).unlink()
    with pytest.raises(ValueError, match=r"\ACan't load model: [^\n]+\Z"):
        ffnmem.load_model(folder)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_bert_never_gets_another_tokenizer(tiny_folder, tmp_path, name):
    folder = shutil.copytree(tiny_folder("bert"), tmp_path / "model", ignore=shutil.ignore_patterns(name))
    with pytest.raises(ValueError, match=name):
        ffnmem.load_model(folder)


def test_missing_weights_are_never_filled_at_random(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: w for name, w in weights.items() if "h.1.mlp" not in name}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="lacks 4"):
        ffnmem.load_model(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [(hf.T5Config, "t5 is an encoder-decoder"), (hf.BartConfig, "bart is an encoder-decoder")],
)
def test_other_kinds_of_model_are_refused_by_name(config, cause, tmp_path):
    config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        ffnmem.load_model(tmp_path)


def test_remote_code_is_not_run(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        ffnmem.load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("hook", "cause"), [("mlp.in.hook_out", "don't rebuild"), ("mlp.in.hook_in", "48 entries")]
)
def test_the_self_check_catches_a_hook_on_the_wrong_tensor(folder, monkeypatch, hook, cause):
    monkeypatch.setitem(network._HOOK_POINTS, "neurons", hook)
    with pytest.raises(ValueError, match=cause):
        ffnmem.load_model(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int4"}, "float32"),
        ({"device": "abacus"}, "abacus"),
        ({"source": "/no/such"}, "no folder"),
        ({"source": 3}, "hub name"),
    ],
)
def test_bad_options(folder, options, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.load_model(**{"source": folder, **options})


def test_an_export_replaces_nothing(tiny, tiny_folder, tmp_path):
    (tmp_path / "file").touch()
    for taken in (tiny_folder("llama"), tmp_path / "file"):
        with pytest.raises(ValueError, match="not an empty folder"):
            tiny("gpt2").export(taken)
    with pytest.raises(ValueError, match="Can't write"):
        tiny("gpt2").export(tmp_path / "file/below")
