"""An edit changes the weights only while it is applied, and only the weights that it belongs to."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import ffnmem
from ffnmem import Edit, Fact
from ffnmem.editing.edits import Update
from ffnmem.model.prompts import encode
from tests.oracle import Oracle
from tests.tiny import ARCHITECTURES

FACT = Fact("The capital of [X] is", "Paris", subject="France")


def random_edit(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keys, values = (
        torch.randn(size, generator=generator) for size in ((model.n_neurons, 2), (2, model.d_model))
    )
    updates = {
        0: Update(torch.arange(model.n_neurons), keys / 9, values),
        2: Update.of_rows(torch.tensor([7, 3]), values),
    }
    return Edit("rome", model.name, model.weights_hash(), updates, ("法国",))


def logprob(model):
    return ffnmem.score(model, FACT)["logprob"].item()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hundred_applications_and_undos_leave_the_weights_identical(tiny_folder, dtype):
    model = ffnmem.load_model(tiny_folder("gpt2"), dtype=dtype)
    edit, before = random_edit(model), [weight.clone() for weight in model.bridge.parameters()]
    edited = set()
    for _ in range(100):
        with edit.applied(model):
            edited.add(model.weights_hash())
    assert len(edited) == 1
    assert edited != {edit.weights_hash}
    assert all(map(torch.equal, before, model.bridge.parameters()))


def test_an_exception_restores_the_weights_and_the_answers(tiny):
    model = tiny("llama")
    edit = random_edit(model)
    fact = ffnmem.Fact("The capital of France is", "Paris")
    before = ffnmem.score(model, fact).logprob[0]
    with pytest.raises(KeyboardInterrupt), edit.applied(model):
        assert ffnmem.score(model, fact).logprob[0] != before
        raise KeyboardInterrupt
    assert ffnmem.score(model, fact).logprob[0] == before
    assert model.weights_hash() == edit.weights_hash


def test_an_update_that_fails_halfway_is_undone(tiny):
    model = tiny("gpt2")
    edit = random_edit(model)
    broken = replace(edit, updates={**edit.updates, 9: edit.updates[0]})
    with pytest.raises(IndexError), broken.applied(model):
        pass
    assert model.weights_hash() == edit.weights_hash


def test_other_weights_are_refused_and_an_edit_made_inside_another_nests(tiny):
    model = tiny("gpt2")
    outer = random_edit(model)
    with pytest.raises(ValueError, match="other weights"), outer.applied(tiny("llama")):
        pass
    with outer.applied(model):
        with pytest.raises(ValueError, match="inside an edit already"), outer.applied(model):
            pass
        inner = ffnmem.erase(model, [(0, 1)])
        with inner.applied(model):
            assert not model.values(0)[1].any()
    assert model.weights_hash() == outer.weights_hash


@settings(max_examples=10)
@given(
    st.sampled_from(["gpt2", "gemma2", "bert"]), st.lists(st.tuples(st.integers(0, 2), st.integers(0, 47)))
)
def test_erasing_equals_ablating_everywhere(tiny, architecture, neurons):
    model = tiny(architecture)
    with ffnmem.erase(model, neurons).applied(model):
        assert not any(model.values(layer)[neuron].any() for layer, neuron in neurons)
        erased = logprob(model)
    assert erased == pytest.approx(ffnmem.ablate(model, FACT, neurons)["logprob_after"].item(), abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plain_transformers_loads_an_export_with_the_same_probabilities(tiny, architecture, tmp_path):
    model = tiny(architecture)
    edit = random_edit(model)
    with edit.applied(model):
        edited = logprob(model)
    plain = Oracle(edit.export(model, tmp_path / "edited"))
    assert plain.of(encode(model, FACT)[0]).item() == pytest.approx(edited, abs=1e-4)
    assert abs(edited - logprob(model)) > 1e-3


def test_nothing_but_an_edit_is_overwritten(tiny, tiny_folder):
    model, folder = tiny("gpt2"), tiny_folder("gpt2")
    with pytest.raises(ValueError, match="not an empty folder"):
        random_edit(model).export(model, folder)
    with pytest.raises(ValueError, match="is not an edit"):
        random_edit(model).save(folder / "model.safetensors")


def test_a_saved_edit_comes_back_whole(tiny, tmp_path):
    model, path = tiny("qwen3"), tmp_path / "new" / "编辑.safetensors"
    random_edit(model, seed=1).save(path)
    edit = random_edit(model)
    loaded = Edit.load(edit.save(path))
    assert (repr(loaded), loaded.failed) == (repr(edit), edit.failed)
    with edit.applied(model):
        expected = model.weights_hash()
    with loaded.applied(model):
        assert model.weights_hash() == expected
    assert Edit.load(ffnmem.erase(model, []).save(path)).layers == []


def test_an_edit_of_the_first_format_still_opens():
    edit = Edit.load(Path(__file__).with_name("format_1.safetensors"))
    assert (edit.method, edit.model_name, edit.weights_hash, edit.failed) == (
        "rome",
        "tiny",
        "0" * 32,
        ("法国",),
    )
    update = edit.updates[1]
    assert update.neurons.tolist() == [5, 2]
    assert (update.keys @ update.values).tolist() == [[3, 4, 5], [6, 8, 10]]


def test_an_edit_of_the_second_format_opens_with_its_facts_and_keys():
    edit = Edit.load(Path(__file__).with_name("format_2.safetensors"))
    (rewrite,), update = edit.rewrites, edit.updates[1]
    assert (rewrite.fact.prompts[0], rewrite.new_answer) == ("法国的首都是", "伦敦")
    assert [neighbor.answer for neighbor in rewrite.neighbors] == ["柏林"]
    assert edit.failed == edit.lost == edit.subjects == ("法国",)
    assert (update.activations @ update.keys @ update.values).tolist() == [[3, 4, 5]]


def test_a_file_that_is_no_edit_is_named(tiny, tmp_path):
    path = random_edit(tiny("gpt2")).save(tmp_path / "edit")
    for name, content in {"empty": b"", "cut": path.read_bytes()[:-9], "text": b"no edit at all"}.items():
        (tmp_path / name).write_bytes(content)
    save_file({"x": torch.ones(1)}, tmp_path / "other")
    save_file({}, tmp_path / "newer", {"ffnmem_edit": "3"})
    odd = {"0.neurons": torch.tensor(0), "0.keys": torch.ones(1, 1), "0.values": torch.ones(1)}
    save_file(odd, tmp_path / "odd", {"ffnmem_edit": "1"})
    causes = {"other": "other tensors", "newer": "newer ffnmem", "odd": "don't fit"}
    for name in ("empty", "cut", "text", "missing", *causes):
        with pytest.raises(ValueError, match=f"{name} as an edit.*{causes.get(name, '')}"):
            Edit.load(tmp_path / name)


@pytest.mark.parametrize("architecture", ["gpt2", "bert", "llama"])
def test_an_edit_that_holds_the_hash_of_half_precision_bytes_applies(tiny_folder, tiny, architecture):
    plain = Oracle(tiny_folder(architecture)).model.to(torch.bfloat16)
    weights = [weight.detach().flatten().view(torch.uint8) for _, weight in sorted(plain.named_parameters())]
    model = ffnmem.load_model(tiny_folder(architecture), dtype="bf16")
    edit = replace(random_edit(model), weights_hash=xxhash.xxh3_128_hexdigest(torch.cat(weights).numpy()))
    with edit.applied(model):
        edited = logprob(model)
    assert edited != logprob(model)
    with pytest.raises(ValueError, match="other weights"):
        edit.check(tiny(architecture))
