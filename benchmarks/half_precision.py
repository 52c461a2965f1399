"""Half-precision weights against their fp32 copy, and the peak memory of a large model.

python benchmarks/half_precision.py [agreement MODEL ...]
python benchmarks/half_precision.py write FOLDER    # 3.2 billion random weights in bf16, 6.4 GB
python benchmarks/half_precision.py peak FOLDER
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf

import ffnmem

# The sizes of Llama-3.2-3B.
LARGE = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128256}
LARGE |= {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}


def agreement(*names: str) -> None:
    facts = [
        ffnmem.Fact(f.prompt, f.answer, subject=f.subject)
        for f in ffnmem.load_facts("bundled", language="en", limit=8)
    ]
    for name in names:
        half = ffnmem.load_model(name, dtype="bf16")
        with tempfile.TemporaryDirectory() as folder:
            whole = ffnmem.load_model(half.export(folder), dtype="fp32")
            tables, seconds = [], []
            for model in (half, whole):
                start = time.process_time()
                tables.append(ffnmem.attribute(model, facts, top_k=20))
                seconds.append(time.process_time() - start)
        both = tables[0].merge(tables[1], on=["fact", "layer", "neuron"])
        gap = (both["score_x"] - both["score_y"]).abs().max()
        print(
            f"{name}: at least {both.groupby('fact').size().min()} of the top 20 agree on each of "
            f"{both['fact'].nunique()} facts, and scores within {gap:.1e}. "
            f"bf16 takes {seconds[0]:.1f} s, and fp32 {seconds[1]:.1f} s."
        )


def write(folder: str) -> None:
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**LARGE), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.copy_(0.02 * torch.randn(weight.shape) if weight.ndim > 1 else torch.ones(weight.shape))
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def peak(folder: str) -> None:
    size, start = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")), time.perf_counter()

    def report(step: str) -> None:
        most = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds = time.perf_counter() - start
        print(f"{step}: {most / 1e9:.2f} GB, {most / size:.2f} × the file, after {seconds:.0f} s", flush=True)

    model = ffnmem.load_model(folder)
    report("load_model")
    fact = ffnmem.Fact("The capital of France is", "Paris", subject="France")
    ffnmem.attribute(model, fact, top_k=20)
    report("attribute")
    print(ffnmem.verify(model, fact).labels)
    report("verify")


if __name__ == "__main__":
    step, *arguments = sys.argv[1:] or ["agreement", "EleutherAI/pythia-160m", "distilbert/distilgpt2"]
    {"agreement": agreement, "write": write, "peak": peak}[step](*arguments)
