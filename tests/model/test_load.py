import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.transformers import helpers

import ffnmem
from ffnmem import Fact
from ffnmem.model import checkpoints, loading, network, placement
from tests.tiny import ARCHITECTURES, save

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


def test_a_multimodal_model_installs_nothing(tiny_folder, monkeypatch):
    reached = []
    monkeypatch.setattr(helpers, "_ensure_torchvision", lambda: reached.append(True))
    folder = tiny_folder("gemma3mm")
    ffnmem.load_model(folder)
    assert not reached
    TransformerBridge.boot_transformers(str(folder), device="cpu")
    assert reached


def test_mps_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [placement.device_map(asked)[""].type for asked in (None, "auto", "mps")] == ["cpu", "cpu", "mps"]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    assert [placement.device_map(asked) for asked in (None, "auto")] == [{"": torch.device("cuda")}, "auto"]


def test_a_bridge_is_not_credited_with_the_commit_of_main(folder, monkeypatch):
    monkeypatch.setattr(loading, "_commit", lambda _, revision: f"commit of {revision or 'main'}")
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
    assert ffnmem.load_model(bridge).revision is None
    assert ffnmem.load_model(bridge, revision="step1").revision == "commit of step1"


def test_an_export_keeps_the_stop_tokens(folder, tmp_path):
    settings = {"eos_token_id": [2, 7], "temperature": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    again = ffnmem.load_model(ffnmem.load_model(folder).export(tmp_path / "out"))
    assert (again.end_tokens, again.network.hf.generation_config.temperature) == ({2, 7}, 0.6)


def test_a_change_that_a_checkpoint_cannot_hold_is_not_exported(folder, tmp_path):
    model = ffnmem.load_model(folder)
    before = model.fingerprint()
    model.bridge.blocks[1].attn.q.original_component.weight.data += 1
    assert model.fingerprint() != before
    with pytest.raises(ValueError, match="fused projection"):
        model.export(tmp_path / "out")


def test_weights_are_hashed_again_only_when_they_change(tmp_path, monkeypatch):
    model = ffnmem.load_model(save("gpt2", tmp_path, hidden_size=512, n_inner=512, num_hidden_layers=1))
    seen, read = {model.weights_hash()}, []
    monkeypatch.setattr(checkpoints, "full_precision", lambda part: read.append(part) or part)
    assert model.weights_hash() in seen
    assert not read
    for values in (model.values(0)[3, 3:4], model.values(0).data[7], model.values(0).data[:, 9]):
        values += 1
        seen.add(model.weights_hash())
    assert len(seen) == 4


def test_longrope_is_kept_to_the_length_at_which_a_batch_cannot_change_it(tiny):
    assert tiny("phi3long").vocabulary.context == 64
