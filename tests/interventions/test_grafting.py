import copy
import re
from functools import cache

import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode
from tests import planted
from tests.oracle import Oracle
from tests.tiny import ARCHITECTURES

FACT = Fact("法国的首都是", "巴黎", subject="法国")


def part_of(name):
    """A plain model's weight, judged by its name alone."""
    layer = re.search(r"\.(\d+)\.", name)
    if not layer:
        return "embeddings", None
    if re.search(r"ln_\d|layernorm", name.lower()):
        return "norms", int(layer[1])
    if re.search("attn|attention", name):
        return "attention", int(layer[1])
    return "values" if re.search(r"c_proj|4h_to_h|down_proj|output\.dense", name) else "keys", int(layer[1])


@pytest.fixture(scope="module")
def tuned(oracle, tmp_path_factory):
    """A copy in which every weight differs, as an ffnmem model and a plain one."""

    @cache
    def make(architecture):
        plain, folder = copy.deepcopy(oracle(architecture)), tmp_path_factory.mktemp("tuned")
        generator = torch.Generator().manual_seed(0)
        for weight in plain.model.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
        plain.model.save_pretrained(folder)
        plain.tokenizer.save_pretrained(folder)
        return ffnmem.load_model(folder), plain

    return make


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "parts",
    [{"keys": [0], "values": [1, 2]}, {"attention": [0, 2]}, {"norms": [1], "embeddings": [None]}],
    ids="+".join,
)
def test_a_graft_equals_copying_a_plain_models_weights(tiny, oracle, tuned, architecture, parts):
    model, (donor, plain_donor) = tiny(architecture), tuned(architecture)
    plain, count = copy.deepcopy(oracle(architecture)), 0
    for name, weight in plain.model.named_parameters():
        part, layer = part_of(name)
        if layer in parts.get(part, ()):
            count += weight.copy_(plain_donor.model.get_parameter(name)).numel()
    own = model.weights_hash()
    asked = {part: None if part == "embeddings" else layers for part, layers in parts.items()}
    row = ffnmem.graft(model, FACT, donor, parts=asked).iloc[0]
    assert row["logprob_after"] == pytest.approx(plain.of(encode(model, FACT)[0]).item(), abs=1e-4)
    assert abs(row["logprob_after"] - row["logprob_before"]) > 1e-3
    assert row["parameters"] == count
    assert model.weights_hash() == own


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_parts_make_up_the_whole_model(tiny, tuned, architecture):
    model, donor = tiny(architecture), tuned(architecture)[0]
    with ffnmem.grafted(model, donor, ["ffn", "attention", "norms", "embeddings"]):
        assert model.weights_hash() == donor.weights_hash()


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "bloom"])
def test_an_export_has_the_grafted_attention(tiny, tuned, architecture, tmp_path):
    model = tiny(architecture)
    with ffnmem.grafted(model, tuned(architecture)[0], "attention"):
        model.export(tmp_path)
        expected = ffnmem.score(model, FACT)["logprob"][0]
    assert Oracle(tmp_path).of(encode(model, FACT)[0]).item() == pytest.approx(expected, abs=1e-4)


def test_both_models_survive_writes_nesting_and_an_interrupt(tiny, tuned):
    model, donor = tiny("gpt2"), tuned("gpt2")[0]
    hashes = model.weights_hash(), donor.weights_hash()
    with (
        pytest.raises(KeyboardInterrupt),
        ffnmem.grafted(model, donor),
        ffnmem.grafted(model, donor, "values"),
    ):
        model.values(1).zero_()
        raise KeyboardInterrupt
    assert (model.weights_hash(), donor.weights_hash()) == hashes


def test_grafting_points_to_the_planted_layer(tmp_path):
    blank, taught = (ffnmem.load_model(planted.save(tmp_path / kind, kind)) for kind in ("blank", "planted"))
    facts = planted.FACTS[:12]
    for model, donor, sign in ((blank, taught, 1), (taught, blank, -1)):
        table = ffnmem.graft(model, facts, donor, by_layer=True)
        assert table["layer"].tolist()[:5] == [0, 1, 2, 3, 0]
        gain = sign * (table["prob_after"] - table["prob_before"]).groupby(table["layer"]).mean()
        assert gain[planted.LAYER] > 0.5
        assert gain.drop(planted.LAYER).abs().max() < 0.01


def test_a_run_tells_donors_apart(tiny, tuned, tmp_path):
    model, run = tiny("gpt2"), ffnmem.Run(tmp_path)
    for donor in (model, tuned("gpt2")[0]):
        found = run.table("graft", ffnmem.graft, model, [FACT], donor)
        pd.testing.assert_frame_equal(found, ffnmem.graft(model, FACT, donor), check_dtype=False)


@pytest.mark.parametrize(
    ("donor", "options", "message"),
    [
        ("llama", {}, "is no copy of"),
        (None, {}, "donor must be a model"),
        ("gpt2", {"parts": "mlp"}, "Unknown part 'mlp'"),
        ("gpt2", {"layers": [-1]}, "from 0 to 2"),
        ("gpt2", {"parts": {"ffn": 1}, "layers": 1}, "Leave out layers"),
        ("gpt2", {"parts": "embeddings", "by_layer": True}, "in no layer"),
    ],
)
def test_mistakes_are_named(tiny, donor, options, message):
    with pytest.raises(ValueError, match=message):
        ffnmem.graft(tiny("gpt2"), FACT, donor and tiny(donor), **options)
