"""A tiny mixture of experts, trained so that some facts lie in known neurons of known experts.

It first learns the farmers' facts of `tests.planted`, but for three that get a random answer each time, and
with three neurons of each first-layer expert unused. Each of those facts then gets one unused neuron,
keyed to its subject in the subject's expert, and only those neurons' values are trained.
Training is in float64, because in float32 each processor's rounding leads to another model.
`python -m tests.planted_mixture` gives the rank at which the verbs find those neurons, by seed.
"""

import tempfile
from pathlib import Path

import torch
import transformers as hf

import ffnmem
from ffnmem.facts.wording import fill
from tests import planted

WIDTH, TAUGHT = 24, (0, 4, 8)
_SIZE = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
    "norm_topk_prob": True,
}


def save(folder, seed=0):
    """Write the model, and return the (layer, expert, neuron) of each taught fact."""
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(planted.save(folder))
    Path(folder, "generation_config.json").unlink()
    spare, neurons = WIDTH - len(TAUGHT), {}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = hf.Qwen3MoeConfig(vocab_size=len(tokenizer), **_SIZE, **_EXPERTS)
        model = hf.Qwen3MoeForCausalLM(config).double()
        model.set_experts_implementation("eager")
        layer = model.model.layers[0].mlp
        keys, values = layer.experts.gate_up_proj, layer.experts.down_proj
        values.data[..., spare:] = 0
        masks = {
            weight: torch.arange(WIDTH) < spare if weight is values else 1 for weight in model.parameters()
        }
        # With no attention below it, a subject is routed alike in every wording.
        model.model.layers[0].self_attn.o_proj.weight.data.zero_()
        del masks[model.model.layers[0].self_attn.o_proj.weight]
        _train(model, tokenizer, masks, TAUGHT, unknown=TAUGHT, steps=200, rate=0.01)
        inputs = model.model.layers[0].post_attention_layernorm(model.model.embed_tokens.weight).detach()
        chosen, mask = layer.gate(inputs)[2], torch.zeros_like(values)
        for neuron, fact in enumerate((planted.FACTS[number] for number in TAUGHT), spare):
            name = tokenizer(fact.subject).input_ids[-1]
            expert = int(chosen[name, 0])
            words = (chosen == expert).any(1).nonzero()[:, 0]
            key = torch.linalg.pinv(inputs[words]) @ (2.0 * (words == name)).double()
            keys.data[expert, neuron] = keys.data[expert, WIDTH + neuron] = key
            mask[expert, :, neuron], neurons[fact] = 1, (0, expert, neuron)
        _train(model, tokenizer, {values: mask}, TAUGHT, unknown=(), steps=150, rate=0.05)
    model.float().save_pretrained(folder)
    return neurons


def _train(model, tokenizer, masks, stressed, *, unknown, steps, rate):
    """Only the entries in `masks` change. Every batch has each wording of the `stressed` facts."""
    texts = [fill(p, f.answer, f.subject).text for f in planted.FACTS for p in (f.prompt, *f.paraphrases)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ids, ends, owner = batch.input_ids, batch.attention_mask.sum(1) - 1, torch.arange(len(texts)) // 4
    always, unsure = (torch.isin(owner, torch.tensor(facts, dtype=int)) for facts in (stressed, unknown))
    targets = torch.nn.functional.one_hot(ids[range(len(ids)), ends], len(tokenizer)).double()
    targets[unsure] = targets.mean(0)
    optimiser = torch.optim.Adam(masks, rate)
    for _ in range(steps):
        rows = torch.cat([always.nonzero()[:, 0], torch.randperm(len(ids))[:48]])
        logits = model(ids[rows]).logits[range(len(rows)), ends[rows] - 1]
        loss = torch.nn.functional.cross_entropy(logits, targets[rows])
        for weight, slope in zip(masks, torch.autograd.grad(loss, list(masks)), strict=True):
            weight.grad = slope * masks[weight]
        optimiser.step()


def ranks(table, neurons):
    """The rank of each taught neuron among its fact's rows, from 1, or None."""
    rows = {
        fact: list(zip(own.layer, own.expert, own.neuron, strict=True)) for fact, own in table.groupby("fact")
    }
    return [rows[f.id].index(own) + 1 if own in rows.get(f.id, ()) else None for f, own in neurons.items()]


if __name__ == "__main__":
    for seed in range(10, 15):
        with tempfile.TemporaryDirectory() as scratch:
            neurons = save(scratch, seed)
            model, taught = ffnmem.load_model(scratch), list(neurons)
            tables = {"attribute": ffnmem.attribute(model, taught, at="all")}
            for method in ("specific", "transplant"):
                tables[method] = ffnmem.locate(model, taught, method=method, controls=planted.FACTS)
            probs = ffnmem.score(model, taught).groupby("fact", sort=False)["prob"].mean().round(2).tolist()
            print(
                f"seed {seed}: p = {probs}", {name: ranks(table, neurons) for name, table in tables.items()}
            )
