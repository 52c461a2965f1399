"""RelP, direct attribution and the log-probability increase, each against its formula on a plain model."""

import copy
from contextlib import ExitStack
from unittest import mock

import torch
from transformers.models.roberta import modeling_roberta

import ffnmem
from tests.attribution.cases import FACTS, check_additive, distance, every_architecture, scored

ACTIVATIONS = ("act", "act_fn", "gelu_impl", "intermediate_act_fn", "transform_act_fn")


def held_norm(norm, x, like):
    """A norm of `x` without its bias, at the scale that it has on `like`."""
    if isinstance(norm, torch.nn.LayerNorm):
        scale = (like.var(-1, keepdim=True, correction=0) + norm.eps).sqrt()
        return (x - x.mean(-1, keepdim=True)) / scale * norm.weight
    weight = 1 + norm.weight if "Gemma" in type(norm).__name__ else norm.weight
    return x / (like.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


def with_rules(judge):
    """A copy of the judge whose modules spell out RelP's rules."""
    judge = copy.deepcopy(judge)
    for name, module in judge.model.named_modules():
        if type(module).__name__.endswith("Norm"):
            module.register_forward_hook(
                lambda m, x, y: held_norm(m, x[0], x[0].detach()) + getattr(m, "bias", 0)
            )
        elif name.rpartition(".")[2] in ACTIVATIONS:
            module.register_forward_hook(lambda m, x, y: x[0] * (y / x[0]).detach())
        elif name.endswith(("gate_proj", "up_proj")):
            module.register_forward_hook(lambda m, x, y: (y + y.detach()) / 2)
    return judge


def inputs_of(judge, prompt):
    """What each module is given at the answer's positions, by name."""
    seen = {}
    with ExitStack() as stack:
        for name, module in judge.model.named_modules():
            if not list(module.children()):
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, x, name=name: seen.update({name: x[:1]}))
                )
        judge.of(prompt)
    return {name: x[0][0, list(prompt.answer), None] for name, x in seen.items() if x and x[0].ndim == 3}


def names_of(judge):
    return {module: name for name, module in judge.model.named_modules()}


def written(judge, prompt, layer, seen):
    """Each neuron's activation times its value, as (position, neuron, model), and after Gemma 2's norm."""
    block, names = judge.blocks[layer], names_of(judge)
    down = block.get_submodule(judge.down)
    values = down.weight.T if isinstance(down, torch.nn.Linear) else down.weight
    parts = seen[names[down]].transpose(1, 2) * values
    if norm := getattr(block, "post_feedforward_layernorm", None):
        return held_norm(norm, parts, seen[names[norm]])
    return parts


def head_of(judge):
    """The modules between the last block and the unembedding: a masked model's dense layer, and a norm."""
    modules = [module for name, module in judge.model.named_modules() if not any(map(str.isdigit, name))]
    norm = [module for module in modules if type(module).__name__.endswith("Norm")][-1]
    return next(m for m in modules if isinstance(m, torch.nn.Linear)) if judge.masked else None, norm


@every_architecture
def test_relp_is_the_gradient_under_its_rules(architecture, tiny, oracle):
    model, judge, gelu = tiny(architecture), with_rules(oracle(architecture)), modeling_roberta.gelu

    def expected(prompt, positions):
        with mock.patch.object(modeling_roberta, "gelu", lambda x: x * (gelu(x) / x).detach()):
            return torch.mul(*judge.read(prompt))[:, positions]

    check_additive(model, "relp", expected)
    for (*_, relp), (*_, plain) in zip(scored(model, "relp"), scored(model, "gradient"), strict=True):
        assert distance(relp, plain) > 0.05


@every_architecture
def test_direct_carries_each_value_through_the_norms_to_the_logit(architecture, tiny, oracle):
    judge = oracle(architecture)
    names, (dense, final) = names_of(judge), head_of(judge)

    def expected(prompt, positions):
        seen, scores = inputs_of(judge, prompt), []
        output = judge.model.get_output_embeddings()
        rows = output.weight.expand(len(positions), -1, -1)
        if architecture == "gemma2":  # the slope of its cap on the logits
            rows = rows / (output(seen[names[output]]) / 5).cosh().square().transpose(1, 2)
        unembedding = (rows[range(len(positions)), list(prompt.targets)] - rows.mean(1))[:, None]
        for layer in range(len(judge.blocks)):
            x = written(judge, prompt, layer, seen)
            if judge.masked:
                norms = [
                    n
                    for b in judge.blocks[layer:]
                    for n in (b.attention.output.LayerNorm, b.output.LayerNorm)
                ]
                for norm in norms[1:]:
                    x = held_norm(norm, x, seen[names[norm]])
                x = x @ dense.weight.T * seen[names[final]] / dense(seen[names[dense]])
            scores.append((held_norm(final, x, seen[names[final]]) * unembedding).sum(-1))
        return torch.stack(scores)

    check_additive(tiny(architecture), "direct", expected, ["answer"])


@every_architecture
def test_logprob_increase_reads_the_stream_with_one_value_added(architecture, tiny, oracle):
    judge = oracle(architecture)
    names, (dense, final) = names_of(judge), head_of(judge)

    def read(block, x):
        if judge.masked:
            x = torch.nn.functional.gelu(dense(block.output.LayerNorm(x)))
        logits = judge.model.get_output_embeddings()(final(x))
        return (5 * (logits / 5).tanh() if architecture == "gemma2" else logits).log_softmax(-1)

    def expected(prompt, positions):
        seen, scores = inputs_of(judge, prompt), []
        ffn, residual = (judge.read(prompt, site)[0][:, positions, None] for site in ("ffn", "residual"))
        for layer, block in enumerate(judge.blocks):
            if judge.masked:
                before = seen[names[block.intermediate.dense]]
            else:
                before = residual[layer] - getattr(block, "post_feedforward_layernorm", torch.clone)(
                    ffn[layer]
                )
            increase = read(block, before + written(judge, prompt, layer, seen)) - read(block, before)
            scores.append(increase[range(len(positions)), :, list(prompt.targets)])
        return torch.stack(scores)

    check_additive(tiny(architecture), "logprob_increase", expected, ["answer"])


def test_the_rules_end_with_the_call(tiny):
    model = tiny("bert")
    before = ffnmem.attribute(model, FACTS, method="gradient")
    for method in ("relp", "direct"):
        ffnmem.attribute(model, FACTS, method=method)
    assert ffnmem.attribute(model, FACTS, method="gradient").equals(before)
