"""Every verb against the oracle, on any architecture. `python -m tests.every_verb [NAME ...]` runs them all.

A check yields pairs of what a verb gave and what the oracle gives.
"""

import copy
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import torch

import ffnmem
from ffnmem import Fact, Rewrite
from ffnmem.model.prompts import encode, excerpts
from ffnmem.tracing.corruption import corruption
from ffnmem.units import Units, existing, unit_columns
from tests import tiny
from tests.oracle import ATTENTION, Oracle, path_in, scaled
from tests.tracing.plain_trace import noise_hooks, plain_trace

TOLERANCE = 1e-3
FACT = Fact("The capital of France is", "Paris", subject="France")
OTHER = Fact("The capital of Japan is", "Tokyo", subject="Japan")
FACTS = [FACT, Fact("Far from here, in Peru, they all speak", "Spanish", subject="Peru")]
TEXTS = ["The capital of Peru is Lima.", "In Spain the food is good, and it is warm.", "Japan is far."]
_NORMS_AFTER_FFN = ("post_feedforward_layernorm", "post_mlp_layernorm")
_ACTIVATIONS = ("act", "act_fn", "activation_fn", "gelu_impl", "intermediate_act_fn", "transform_act_fn")


class Case:
    def __init__(self, model, judge):
        self.model, self.judge, self.last = model, judge, model.n_layers - 1
        self.prompts = encode(model, FACTS)
        self.prompt = self.prompts[0]
        every = np.argwhere(existing(model, "neuron"))
        self.pairs = every[np.random.default_rng(0).permutation(len(every))[:24]]
        self.neurons = pd.DataFrame(unit_columns(model, "neuron", self.pairs))

    def places(self, table):
        """The (layer, place) of each of a table's rows."""
        rows = Units.parse(table.drop(columns="fact", errors="ignore")).checked(self.model).rows
        return np.frombuffer(rows, np.int64).reshape(-1, 3)[:, 1:].tolist()

    def scored(self, method, **options):
        table = ffnmem.attribute(self.model, FACTS, method=method, **options)
        return [(p, table[table["fact"] == p.fact.id]) for p in self.prompts]

    def head(self, states):
        """The logits if the last block gave these states."""
        with self.judge.hook("residual", self.last, lambda _: states[None]):
            return self.judge.model(torch.full((1, len(states)), 5)).logits[0]

    def part(self, layer, *names):
        modules = dict(self.judge.blocks[layer].named_modules())
        return next((modules[name] for name in names if name in modules), None)

    def post_norm(self, layer):
        before = getattr(self.judge.model.config, "do_layer_norm_before", True)
        return self.part(layer, "output.LayerNorm", *["final_layer_norm"] * (not before))

    def value(self, layer, neuron):
        down = self.part(layer, self.judge.down)
        return down.weight[:, neuron] if isinstance(down, torch.nn.Linear) else down.weight[neuron]

    def with_ffn(self, prompt, layer, written):
        """The stream if the FFN wrote this, at the scale that any norm after it has on its real output."""
        with ExitStack() as stack:
            if norm := self.part(layer, *_NORMS_AFTER_FFN):
                stack.enter_context(norm.register_forward_hook(lambda _, x, y: y / x[0] * written))
            else:
                stack.enter_context(self.judge.hook("ffn", layer, lambda x: 0 * x + written))
            if side := self.part(layer, "post_per_layer_input_norm"):
                stack.enter_context(side.register_forward_hook(lambda _, __, y: 0 * y))
            stream = self.judge.read(prompt, "residual")[0][layer]
        return stream / getattr(self.judge.blocks[layer], "layer_scalar", 1)

    def stream(self, prompt, layer):
        if not self.post_norm(layer):
            return self.with_ffn(prompt, layer, 0.0)
        seen = []
        with self.part(layer, "intermediate", "fc1").register_forward_pre_hook(
            lambda _, x: seen.append(x[0])
        ):
            self.judge.of(prompt)
        return seen[0].reshape(len(prompt), -1)

    def logprob(self, prompt, stream):
        log_probs = self.head(stream[list(prompt.answer)]).log_softmax(-1)
        return log_probs[range(len(prompt.targets)), list(prompt.targets)].sum()


def score(c):
    yield ffnmem.score(c.model, FACTS)["logprob"], [c.judge.of(p) for p in c.prompts]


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


def ablate(c):
    for verb, factor in ((ffnmem.ablate, 0.0), (ffnmem.amplify, 2.0)):
        expected = [c.judge.of(p, scaled(c.pairs, range(len(p)), factor)) for p in c.prompts]
        yield verb(c.model, FACTS, c.neurons)["logprob_after"], expected


def patch(c):
    (source,), p = encode(c.model, OTHER), c.prompt
    given = c.judge.read(source)[0][:, source.subject[-1]]
    both = [ffnmem.Patch(c.neurons, OTHER, at="subject_last"), ffnmem.Scale(c.neurons, 3, at="subject_last")]
    for change, factor in ((both[0], 1), (both, 3)):
        expected = c.judge.of(p, scaled(c.pairs, p.subject[-1:], shift=factor * given))
        yield ffnmem.measure(c.model, FACT, change)["logprob_after"][0], expected


def trace(c):
    p = c.prompt
    (noisy,) = corruption(c.model, [p], samples=1, noise=3.0, swap=None, seed=0)(p)
    table = ffnmem.trace(c.model, FACTS, samples=1, window=2, at="subject_last")
    table, noisy = table[table["fact"] == FACT.id], replace(noisy, noise=noisy.noise.cpu())
    expected = plain_trace(c.judge, p, noisy, list(range(len(p))), table, 2)
    corrupted = c.judge.of(noisy, noise_hooks(noisy))
    assert abs(corrupted - c.judge.of(p)) > TOLERANCE
    yield table["log_effect"], expected - corrupted.item()
    rows, clean = (
        ffnmem.trace_neurons(c.model, FACT, top_k=3, samples=1),
        c.judge.read(p)[0][:, p.subject[-1]],
    )
    restored = (noise_hooks(noisy) + scaled([n], p.subject[-1:], shift=clean) for n in c.places(rows))
    yield rows["log_effect"], [c.judge.of(noisy, hooks) - corrupted for hooks in restored]


def knock_out(c):
    table, p = ffnmem.knock_out(c.model, FACTS, layers=range(c.model.n_layers)), c.prompt
    blocked = torch.zeros(len(p), len(p))
    blocked[torch.tensor(p.answer)[:, None], torch.tensor(p.subject)] = -1e30
    softmax = torch.nn.functional.softmax

    def masked(x, *args, **kwargs):  # gpt-oss has one more key, its sink.
        attends = x.ndim > 2 and x.shape[-2] == len(p) <= x.shape[-1]
        x = x + torch.nn.functional.pad(blocked, (0, x.shape[-1] - len(p))) if attends else x
        return softmax(x, *args, **kwargs)

    with mock.patch("torch.nn.functional.softmax", masked):
        yield table["logprob_after"][0], c.judge.of(p)


def generate(c):
    table = ffnmem.generate(c.model, FACTS, ffnmem.Scale(c.neurons, -8.0), max_tokens=4)
    for p, text in zip(c.prompts, table["after"], strict=True):
        ids, new = list(p.ids if c.model.masked else p.ids[: p.answer[0] + 1]), []
        for place in p.answer if c.model.masked else range(p.answer[0], p.answer[0] + 4):
            log_probs = c.judge.log_probs(ids, [place], scaled(c.pairs, range(len(ids)), -8.0))
            new.append(int(log_probs[0, : None if c.model.masked else len(c.judge.tokenizer)].argmax()))
            ids[place + (not c.model.masked) : place + 1] = new[-1:]
        new = new if c.model.masked else new[: [*new, 2].index(2)]
        decode = c.model.vocabulary.text if c.model.masked else c.judge.tokenizer.decode
        yield text.strip() == decode(new).strip(), True


def logit_lens(c):
    table, p = ffnmem.logit_lens(c.model, FACTS), c.prompt
    after = c.judge.read(p, "residual")[0]
    expected = [
        c.logprob(p, x) for layer in range(c.model.n_layers) for x in (c.stream(p, layer), after[layer])
    ]
    yield table["logprob"][: len(expected)], expected


def project_values(c):
    def unit(x):
        return x / x.square().mean().sqrt()

    table, p = ffnmem.project_values(c.model, c.neurons[:3], top_k=2, facts=FACT), c.prompt
    states, config = (
        c.judge.read(p, "residual")[0][-1, list(p.answer)],
        c.judge.model.config.get_text_config(),
    )
    size = len(c.judge.tokenizer)
    for (layer, n), row in zip(c.places(table), table.itertuples(), strict=True):
        x = unit(c.value(layer, n))
        if norm := c.post_norm(layer) or c.part(layer, *_NORMS_AFTER_FFN):
            x = unit(norm(x) - norm(0 * x))
        if c.model.masked:
            logits = torch.autograd.functional.jvp(c.head, states, x.expand_as(states))[1].mean(0)[:size]
        else:
            with mock.patch.dict(vars(config), final_logit_softcapping=None):
                logits = torch.sub(*c.head(torch.stack([x, 0 * x])))[:size]
        yield row.logit, logits[row.token_id] - logits.mean()
        raised = scaled([(layer, n)], p.answer, 1.0, torch.ones(c.model.n_layers, c.model.n_neurons))
        change = c.judge.log_probs(p.ids, p.answer, raised) - c.judge.log_probs(p.ids, p.answer)
        yield row.rise, change[:, row.token_id].mean()


def _activations(c, text):
    (passage,) = excerpts(c.model, [text], predict=True)
    ids = next(excerpts(c.model, [text])).ids
    return passage, c.judge.read(type(passage)(ids=ids, tokens=(), answer=(0,), targets=(0,)))[0]


def find_triggers(c):
    table, seen = ffnmem.find_triggers(c.model, c.neurons, TEXTS, top_k=1), []
    for passage, activations in map(partial(_activations, c), TEXTS):
        seen.append(activations[:, max(passage.body.start, not c.model.masked) : passage.body.stop])
    own = torch.cat(seen, dim=1)[c.pairs[:, 0], :, c.pairs[:, 1]]
    yield table[["activation", "mean"]], torch.stack([own.amax(1), own.mean(1)], dim=1)


def contrast(c):
    table = ffnmem.contrast(c.model, TEXTS[:2], TEXTS[1:], word="is", top_k=3, permutations=3)
    means = []
    for text in TEXTS[:2]:
        passage, activations = _activations(c, text)
        start = text.rindex(" is ") + 1
        means.append(activations[:, list(passage.covering([(start, start + 2)]))].mean(1))
    yield table["mean_first"], torch.stack(means).mean(0)[*np.transpose(c.places(table))]


def walk_ffn(c):
    table = ffnmem.walk_ffn(c.model, TEXTS[0], "capital", layer=1)
    position, (passage,) = table["position"].max(), excerpts(c.model, TEXTS[:1])
    found = dict(list(table[table["position"] == position].groupby("stage")["value"]))
    passage = type(passage)(ids=passage.ids, tokens=(), answer=(0,), targets=(0,))
    yield found["stream"], c.stream(passage, 1)[position]
    for stage, site in (("activation", "neurons"), ("contraction", "ffn"), ("output", "residual")):
        yield found.get(stage, found["sum"]), c.judge.read(passage, site)[0][1, position]
    if not c.post_norm(1):
        yield found["sum"], c.with_ffn(passage, 1, c.judge.read(passage, "ffn")[0][1])[position]


def linearize(c):
    fit = ffnmem.fit_linear(c.model, TEXTS, layers=1)
    weight, bias = ffnmem.collapse(c.model, fit, 1)
    weight, bias = weight.cpu(), bias.cpu()
    seen, names = [], ("mlp", "intermediate", "fc1")
    with c.part(1, *names).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        expected = c.judge.of(c.prompt, [("ffn", 1, lambda x: (seen[-1] @ weight + bias).view_as(x))])
    yield ffnmem.linearize(c.model, FACT, fit=fit)["logprob_after"][0], expected


def _exported(c, change):
    with tempfile.TemporaryDirectory() as folder, change:
        c.model.export(folder)
        yield ffnmem.score(c.model, FACT)["logprob"][0], Oracle(folder).of(c.prompt)


def erase(c):
    erasure = ffnmem.erase(c.model, c.neurons)
    expected = c.judge.of(c.prompt, scaled(c.pairs, range(len(c.prompt))))
    yield ffnmem.measure(c.model, FACT, erasure)["logprob_after"][0], expected
    yield from _exported(c, erasure.applied(c.model))


def edit(c):
    made = ffnmem.edit(c.model, Rewrite(FACT, "Rome"), corpus=TEXTS, steps=2, prefixes=1, lookalikes=0)
    yield from _exported(c, made.applied(c.model))


def graft(c):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        plain = type(c.judge.model).from_pretrained(c.model.recipe["source"], dtype=torch.float32)
        for weight in plain.parameters():
            weight *= 1 + 0.2 * torch.arange(weight.numel()).sin().view_as(weight)
        plain.save_pretrained(folder)
        c.judge.tokenizer.save_pretrained(folder)
        donor, expected = ffnmem.load_model(folder, device="cpu"), Oracle(folder).of(c.prompt)
        parts = ["ffn", "attention", "norms", "embeddings"]
        yield ffnmem.graft(c.model, FACT, donor, parts=parts)["logprob_after"][0], expected
        yield from _exported(c, ffnmem.grafted(c.model, donor, {"keys": 0, "attention": 1}))


CHECKS = [score, attribute, integrated_gradients, relp, direct, logprob_increase, heads, ablate, patch, trace]
CHECKS += [knock_out, generate, logit_lens, project_values, find_triggers, contrast, walk_ffn, linearize]
CHECKS += [erase, edit, graft]


def errors(model, judge, checks=CHECKS):
    """Each check's largest difference from the oracle, or None where the verb is refused."""
    case, found = Case(model, judge), {}
    for check in checks:
        try:
            pairs = [[np.asarray(side, dtype=float) for side in pair] for pair in check(case)]
            found[check.__name__] = np.max([np.abs(ours - plain).max() for ours, plain in pairs])
        except ValueError as error:
            if f"is refused for {model.name}" not in str(error):
                raise
            found[check.__name__] = None
    return found


def main(names):
    worst = []
    for name in names or tiny.CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            found = errors(ffnmem.load_model(tiny.save(name, f"{folder}/{name}")), Oracle(f"{folder}/{name}"))
        measured = {check: error for check, error in found.items() if error is not None}
        wrong = {check: f"{error:.2g}" for check, error in measured.items() if not error <= TOLERANCE}
        worst.append(np.max(list(measured.values())))
        refused = ", ".join(check for check in found if check not in measured)
        print(f"{name:12} {worst[-1]:.0e}", f"refuses {refused}" * bool(refused), wrong or "", flush=True)
    print(f"{len(worst)} architectures. The largest difference from the oracle is {np.max(worst):.1e}.")
    return int(not np.max(worst) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
