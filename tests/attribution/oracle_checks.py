"""The checks of `tests.every_verb` for each attribution method."""

import copy
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch

from tests.oracle import ATTENTION, path_in, scaled

_ACTIVATIONS = ("act", "act_fn", "activation_fn", "gelu_impl", "intermediate_act_fn", "transform_act_fn")


def attribute(c):
    for p, rows in c.scored("verified", top_k=4, at="all"):
        yield (
            rows["score"],
            [c.judge.of(p) - c.judge.of(p, scaled([n], range(len(p)))) for n in c.places(rows)],
        )
    for p, rows in c.scored("ablation", neurons=c.neurons[:6]):
        yield rows["score"], [c.judge.of(p) - c.judge.of(p, scaled([n], p.answer)) for n in c.places(rows)]
    for p, rows in c.scored("gradient", top_k=None, at="all"):
        yield rows["score"], torch.mul(*c.judge.read(p)).sum(1)[*np.transpose(c.places(rows))]
    for p, rows in c.scored("activation", top_k=None, at="subject"):
        yield rows["score"], c.judge.read(p)[0][:, list(p.subject)].mean(1)[*np.transpose(c.places(rows))]


def integrated_gradients(c):
    p, rows = c.scored("integrated_gradients", steps=2, top_k=None)[0]
    whole, total = c.judge.read(p)[0][:, list(p.answer)], torch.zeros(c.model.n_layers, c.model.n_neurons)
    for layer, scale in ((layer, scale) for layer in range(c.model.n_layers) for scale in (0, 0.5)):
        factor = torch.ones(len(p), 1).index_fill(0, torch.tensor(p.answer), scale)
        hooks = [("neurons", layer, factor.mul)]
        slope = c.judge.read(p, hooks=hooks)[1][layer, list(p.answer)] * c.judge.of(p, hooks).exp()
        total[layer] += (whole[layer] * slope).sum(0) / 2
    yield rows["score"] / total.abs().max().item(), total[*np.transpose(c.places(rows))] / total.abs().max()


def _held(judge):
    """A copy of the judge that holds each norm's scale, each nonlinearity's gain and the routing."""

    def norm(module, given, y):
        x, bias = given[0], getattr(module, "bias", None)
        if torch.allclose(type(module).forward(module, x + 1, *given[1:]), y, atol=1e-3):
            x = x - x.mean(-1, keepdim=True)
        gain = ((y if bias is None else y - bias) / x).detach().nan_to_num()
        return y + gain * (x - x.detach()) - _flow(module, given, y)

    judge = copy.deepcopy(judge)
    for name, module in judge.model.named_modules():
        leaf = name.rpartition(".")[2]
        if "Norm" in type(module).__name__:
            module.register_forward_hook(norm)
        elif leaf in _ACTIVATIONS:
            module.register_forward_hook(lambda _, x, y: x[0] * (y / x[0]).detach().nan_to_num())
        elif leaf in ("routing", "shared_expert_gate"):
            module.register_forward_hook(lambda _, __, y: y.detach())
    return judge


def _flow(module, given, y):
    """Zero, with the gradient that `y` has in its first input alone."""
    own = type(module).forward(module, given[0], *(gate.detach() for gate in given[1:]))
    return own - y.detach()


def _held_gelu(judge):
    """RoBERTa's head calls GELU as a function."""
    code, gelu = sys.modules[type(judge.model).__module__], torch.nn.functional.gelu
    return mock.patch.object(code, "gelu", lambda x: x * (gelu(x) / x).detach(), create=True)


def relp(c):
    judge = _held(c.judge)
    gated = any(
        ("gate_" in name and "input_gate" not in name) or "Wi" in name
        for name, _ in judge.blocks.named_parameters()
    )
    for p, rows in c.scored("relp", top_k=None):
        seen = {}

        def keep(layer, x, seen=seen):  # A gate's two sides get half each.
            return seen.setdefault(layer, ((x + x.detach()) / 2 if gated else x).clone().requires_grad_())

        with _held_gelu(judge):
            logprob = judge.of(p, [("neurons", n, partial(keep, n)) for n in range(c.model.n_layers)])
        slopes = torch.autograd.grad(logprob, list(seen.values()))
        products = (torch.cat(list(seen.values())) * torch.cat(slopes)).detach()[:, list(p.answer)].sum(1)
        yield rows["score"], products[*np.transpose(c.places(rows))]


def direct(c):
    judge = _held(c.judge)
    for name, module in judge.model.named_modules():
        if name.endswith("post_per_layer_input_norm"):
            module.register_forward_hook(lambda _, __, y: y.detach())
    for p, rows in c.scored("direct", top_k=None):
        seen, layers = {}, range(c.model.n_layers)
        hooks = [
            ("neurons", n, lambda x, n=n, s=seen: s.setdefault(n, x.detach().requires_grad_()))
            for n in layers
        ]
        with _held_gelu(judge):
            log_probs = judge.log_probs(
                p.ids, p.answer, hooks + [("channels", n, torch.detach) for n in layers]
            )
        centred = (log_probs - log_probs.mean(1, keepdim=True))[range(len(p.targets)), list(p.targets)].sum()
        products = torch.cat(list(seen.values())).detach() * torch.cat(
            torch.autograd.grad(centred, list(seen.values()))
        )
        yield rows["score"], products[:, list(p.answer)].sum(1)[*np.transpose(c.places(rows))]


def logprob_increase(c):
    p, rows = c.scored("logprob_increase", top_k=3)[0]
    activations = c.judge.read(p)[0]
    for (layer, n), found in zip(c.places(rows), rows["score"], strict=True):
        streams = (c.with_ffn(p, layer, x) for x in (activations[layer, :, n, None] * c.value(layer, n), 0.0))
        yield found, torch.sub(*(c.logprob(p, stream) for stream in streams))


def heads(c):
    p, rows = c.scored("ablation", unit="head", top_k=None, at="all")[0]
    for row in rows[::3].itertuples():
        block = c.judge.blocks[row.layer]
        count = getattr(getattr(block, "linear_attn", None), "num_v_heads", 4)
        width = min(block.get_submodule(path_in(block, ATTENTION)).weight.shape[::-1][:1])
        kept = (torch.arange(width) // (width // count) != row.head).float()
        yield row.score, c.judge.of(p) - c.judge.of(p, [("channels", row.layer, kept.mul)])
