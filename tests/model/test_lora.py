import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge.sources import build_bridge_from_module

import ffnmem
from ffnmem.model.prompts import encode
from tests.oracle_case import FACT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapted(base, targets, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        plain = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **settings)
        return peft.get_peft_model(plain, config).eval()


def logprob(plain, model):
    (prompt,) = encode(model, FACT)
    log_probs = plain(torch.tensor([prompt.ids])).logits[0, list(prompt.answer)].log_softmax(-1)
    return log_probs[range(len(prompt.targets)), list(prompt.targets)].sum().item()


@pytest.mark.parametrize(
    ("architecture", "targets", "beside_base"),
    [
        ("gpt2", ["c_attn", "wte"], False),
        ("gpt_neox", ["query_key_value"], True),
        ("phi3", ["qkv_proj", "gate_up_proj", "down_proj"], False),
    ],
)
def test_an_adapter_is_part_of_the_model_and_of_its_export(
    tiny_folder, tmp_path, architecture, targets, beside_base
):
    folder, plain = tmp_path / "adapter", adapted(tiny_folder(architecture), targets)
    if beside_base:
        shutil.copytree(tiny_folder(architecture), folder)
    plain.save_pretrained(folder, save_embedding_layers=False)
    model = ffnmem.load_model(folder)
    expected = logprob(plain, model)
    for own in (model, ffnmem.load_model(model.export(tmp_path / "merged"))):
        assert ffnmem.score(own, FACT)["logprob"][0] == pytest.approx(expected, abs=1e-4)
    with plain.disable_adapter():
        assert abs(logprob(plain, model) - expected) > 0.01


def test_an_adapter_that_lacks_weights_is_refused(tiny_folder, tmp_path):
    adapted(tiny_folder("phi3"), ["qkv_proj"]).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if "layers.1" not in name}, file)
    with pytest.raises(ValueError, match="don't fit the base model"):
        ffnmem.load_model(tmp_path)


def test_a_bridge_around_an_unmerged_adapter_is_refused(tiny_folder):
    plain = adapted(tiny_folder("gpt_neox"), ["query_key_value"]).get_base_model()
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_folder("gpt_neox"))
    bridge = build_bridge_from_module(
        plain, type(plain).__name__, hf_config=plain.config, tokenizer=tokenizer
    )
    with pytest.raises(ValueError, match="adapter's folder"):
        ffnmem.load_model(bridge)
