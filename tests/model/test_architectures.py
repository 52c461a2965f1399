"""A sample of `python -m tests.every_verb`, and the self-check's power to fail."""

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import ffnmem
from ffnmem.engine.taps import Taps
from ffnmem.model import loading, network
from tests import every_verb as verbs
from tests.every_verb import errors
from tests.oracle import Oracle
from tests.oracle_case import FACT, TOLERANCE
from tests.tiny import save

READING = [verbs.logit_lens, verbs.project_values, verbs.walk_ffn, verbs.logprob_increase]
ON_NEURONS = [verbs.attribute, verbs.patch, verbs.find_triggers, verbs.project_values, verbs.erase]


@pytest.mark.parametrize(
    ("architecture", "checks", "refused"),
    [
        ("granite", [verbs.trace, *READING], []),
        ("glm4", READING, []),
        ("opt350", READING, []),
        ("phi3", [verbs.graft], []),
        ("falconrw", [verbs.score, verbs.knock_out], []),
        ("modernbert", [verbs.attribute, verbs.logit_lens], []),
        ("gemma4mm", [verbs.attribute, verbs.direct, verbs.generate, verbs.walk_ffn], ["walk_ffn"]),
        ("qwen3_5mm", [verbs.ablate, verbs.heads, verbs.knock_out], ["knock_out"]),
        ("glm4_moe", [*ON_NEURONS, verbs.relp, verbs.linearize, verbs.edit], ["linearize", "edit"]),
        ("gpt_oss", [verbs.patch, verbs.erase, verbs.relp], ["relp"]),
    ],
)
def test_a_verb_equals_the_oracle_or_is_refused(tiny, oracle, architecture, checks, refused):
    found = errors(tiny(architecture), oracle(architecture), checks)
    assert [name for name, error in found.items() if error is None] == refused
    assert {name: error for name, error in found.items() if error and not error <= TOLERANCE} == {}


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("gemma2", torch.bfloat16), ("bert", torch.float16), ("qwen2_moe", torch.bfloat16)],
)
def test_half_precision_equals_fp32_on_the_same_weights(architecture, dtype, tmp_path):
    folder = save(architecture, tmp_path, dtype)
    model, wide = ffnmem.load_model(folder, dtype=dtype), ffnmem.load_model(folder)
    assert (model.dtype, wide.dtype, model.fingerprint()) == (dtype, torch.float32, wide.fingerprint())
    found = errors(model, Oracle(folder), [verbs.attribute, verbs.project_values, verbs.edit])
    assert max(error or 0 for error in found.values()) < 1e-4


def test_a_large_checkpoint_stays_in_half_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(loading.placement, "_MOST_PARAMETERS_WIDENED", 1000)
    assert ffnmem.load_model(save("llama", tmp_path / "half", torch.bfloat16)).dtype == torch.bfloat16
    assert ffnmem.load_model(save("llama", tmp_path / "whole")).dtype == torch.float32


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2_moe"])
def test_a_bridge_in_half_precision_is_computed_in_fp32_and_left_as_it_is(architecture, tmp_path):
    folder = save(architecture, tmp_path, torch.bfloat16)
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu", dtype=torch.bfloat16)
    assert errors(ffnmem.load_model(bridge), Oracle(folder), [verbs.attribute])["attribute"] < 1e-4
    assert bridge("The capital").dtype == torch.bfloat16


def test_shortcuts_are_taken_only_where_they_hold(tiny):
    shortcuts = [(tiny(name).shares_prefix, tiny(name).shares_layers) for name in ("llama", "bert", "gemma4")]
    assert shortcuts == [(True, True), (False, True), (False, False)]


def test_a_bridge_that_computes_another_model_is_refused(tiny_folder, monkeypatch):
    def build(*args, real=loading.build_bridge_from_module, **kwargs):
        bridge = real(*args, **kwargs)
        bridge.blocks[1].attn.q.original_component.weight.data *= 1.1
        return bridge

    monkeypatch.setattr(loading, "build_bridge_from_module", build)
    with pytest.raises(ValueError, match="other logits"):
        ffnmem.load_model(tiny_folder("gpt2"))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "verb"),
    [
        (
            network.Network,
            "embed",
            lambda self, ids, _, real=network.Network.embed: real(self, ids),
            ffnmem.trace,
        ),
        (Taps, "masker", lambda self, layer, rows: lambda mask: mask, ffnmem.knock_out),
        (network.Network, "side_input", lambda self, layer: None, ffnmem.logit_lens),
    ],
)
def test_a_failed_assumption_refuses_its_verbs_alone(tiny_folder, monkeypatch, owner, name, fault, verb):
    monkeypatch.setattr(owner, name, fault)
    model = ffnmem.load_model(tiny_folder("gemma4"))
    assert len(model.refusals) == 1
    with pytest.raises(ValueError, match="is refused for gemma4"):
        verb(model, FACT)


def test_experts_outside_the_ffn_are_refused(tmp_path):
    routed = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    with pytest.raises(ValueError, match="experts of gemma4_text lie outside"):
        ffnmem.load_model(save("gemma4", tmp_path, **routed))
