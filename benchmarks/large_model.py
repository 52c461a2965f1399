"""A model of Llama 3 8B's shape in bfloat16, on a CUDA GPU of 64 GB or more: its error, time and memory.

The weights are random and the tokenizer is GPT-2's, so nothing large is downloaded.
"""

import logging
import tempfile
from functools import partial

import torch
from _timing import timed
from _verbs import distinct_facts, some_neurons
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import ffnmem
from ffnmem.model.prompts import encode

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}


def plain_logprobs(folder: str, prompts: list) -> list[float]:
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cuda")
    with torch.no_grad():
        logits = (plain(torch.tensor([p.ids], device="cuda")).logits[0] for p in prompts)
        return [
            x.log_softmax(-1)[p.answer, p.targets].sum().item() for p, x in zip(prompts, logits, strict=True)
        ]


def main() -> None:
    facts = distinct_facts(320)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            config = LlamaConfig(vocab_size=128256, **SHAPE)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
        model = ffnmem.load_model(folder, device="cuda")
        expected = plain_logprobs(folder, encode(model, facts[:8]))
    gap = (ffnmem.score(model, facts[:8])["logprob"] - expected).abs().max()
    print(f"{model.dtype}, a budget of {model.memory / 1e9:.1f} GB; {gap:.0e} nats from transformers in fp32")
    calls = {
        "score, 320 facts": partial(ffnmem.score, model, facts),
        "ablate, 320 facts": partial(ffnmem.ablate, model, facts, some_neurons(model, 20)),
        "attribute, 1 fact": partial(ffnmem.attribute, model, facts[0]),
        "attribute, gradient, 320 facts": partial(ffnmem.attribute, model, facts, method="gradient"),
        "integrated gradients, steps=20": partial(
            ffnmem.attribute, model, facts[0], method="integrated_gradients", steps=20
        ),
        "trace, 1 fact": partial(ffnmem.trace, model, facts[0]),
        "locate, 1 fact": partial(ffnmem.locate, model, facts[0]),
    }
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        held, seconds = torch.cuda.memory_allocated(), timed(call)[1]
        print(
            f"| {name} | {seconds:.2f} s | {(torch.cuda.max_memory_allocated() - held) / 1e9:.1f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
