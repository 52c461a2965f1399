"""Every verb against the oracle, on any architecture. `python -m tests.every_verb [NAME ...]` runs them all.

A check yields pairs of what a verb gave and what the oracle gives.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

import ffnmem
from ffnmem import Rewrite
from ffnmem.model.prompts import encode, excerpts
from ffnmem.tracing.corruption import corruption
from tests import tiny
from tests.attribution.oracle_checks import (
    attribute,
    direct,
    heads,
    integrated_gradients,
    logprob_increase,
    relp,
)
from tests.oracle import Oracle, scaled
from tests.oracle_case import FACT, FACTS, NORMS_AFTER_FFN, OTHER, TEXTS, TOLERANCE, Case
from tests.tracing.plain_trace import noise_hooks, plain_trace


def score(c):
    yield ffnmem.score(c.model, FACTS)["logprob"], [c.judge.of(p) for p in c.prompts]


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


def locate(c):
    """The verdict has no plain counterpart, but the probabilities that it rests on do."""
    p, (source,) = c.prompt, encode(c.model, OTHER)
    rows = ffnmem.locate(c.model, FACT, method="gradient", k=4)
    products = torch.mul(*c.judge.read(p)).sum(1)
    yield rows["score"] * (1 - c.judge.of(p).exp().item()), products.flatten().topk(4).values
    verdict = ffnmem.verify(c.model, FACT, method="gradient", k=4, samples=19)
    yield np.log(verdict.known["prob"][0]), c.judge.of(p)
    rows = ffnmem.locate(c.model, OTHER, method="transplant", k=4)
    given = c.judge.read(source)[0][:, source.subject[-1]]
    expected = c.judge.of(p, scaled(c.places(rows), p.subject[-1:], shift=given))
    yield ffnmem.patch(c.model, FACT, OTHER, rows, at="subject_last")["logprob_after"][0], expected


def circuit(c):
    """A circuit has no plain counterpart either. It must run, and name only units that the model has."""
    found = ffnmem.circuit(c.model, FACT)
    for table in (found.subject_neurons, found.heads, found.answer_neurons):
        c.places(table)
    yield found.edges["estimate"].isna().any(), False
    yield ffnmem.head_cards(c.model, found.heads, FACT)["prob_before"].map(np.log), c.judge.of(c.prompt)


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
        if norm := c.post_norm(layer) or c.part(layer, *NORMS_AFTER_FFN):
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
CHECKS += [locate, circuit, erase, edit, graft]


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
