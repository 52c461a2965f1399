import random
from dataclasses import replace

import pytest
import torch

from ffnmem import Fact
from ffnmem.engine.batches import Batch, run, scan
from ffnmem.engine.reading import every_layer, read_site
from ffnmem.engine.variants import Change, Cut, Read, Variant
from ffnmem.model.prompts import encode
from tests.tiny import ARCHITECTURES, MASKED

FACTS = [
    Fact("法国的首都是", "巴黎", subject="法国"),
    Fact("The capital of France is", "Paris", subject="France"),
    Fact("Far from here, in Peru, they speak [Y] at home.", "Spanish and Quechua", subject="Peru"),
    Fact("A", "b"),
]
SITES = ["neurons", "ffn", "attention", "channels", "residual"]


def random_variant(model, prompt, rng):
    """A few changes of any kind at different places, with a read where the first one is made."""
    changes = []
    places = [(site, layer) for site in SITES for layer in range(model.n_layers)]
    for site, layer in rng.sample(places, rng.randint(1, 3)):
        first = rng.randrange(len(prompt))
        positions = sorted(rng.sample(range(first, len(prompt)), min(2, len(prompt) - first)))
        width = model.n_neurons if site == "neurons" else model.d_model
        units = rng.choice([None, rng.sample(range(width), 5)])
        generator = torch.Generator().manual_seed(rng.randrange(1000))
        noise = 0.1 * torch.randn(len(positions), 5 if units else width, generator=generator)
        scale = rng.choice([0.3, 2.0, 1.0])
        changes.append(Change(site, layer, positions, units, scale, rng.choice([None, noise])))
    return Variant(prompt, changes, [Read(changes[0].site, changes[0].layer, changes[0].positions)])


def as_hook(change):
    def function(x):
        x = x.clone()
        index = torch.tensor(change.positions)[:, None], torch.tensor(change.units or range(x.shape[-1]))
        x[0][index] = x[0][index] * change.scale + (0 if change.shift is None else change.shift)
        return x

    return change.site, change.layer, function


def judge(oracle, variant, outcome):
    hooks, read = [as_hook(change) for change in variant.changes], variant.reads[0]
    where = read.layer, list(read.positions)
    assert outcome.logprob == pytest.approx(oracle.of(variant.prompt, hooks).item(), abs=1e-3)
    gradient = oracle.read(variant.prompt, read.site, hooks)[1][where]
    assert (outcome.gradients[0] - gradient).norm() <= 2e-3 * gradient.norm() + 1e-6
    value = oracle.read(variant.prompt, read.site, hooks[1:])[0][where]
    assert (outcome.values[0] - value).norm() <= 1e-3 * value.norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_values_and_gradients_equal_the_oracle(tiny, oracle, architecture):
    model, rng = tiny(architecture), random.Random(0)
    variants = [random_variant(model, prompt, rng) for prompt in encode(model, FACTS) * 6]
    for variant, outcome in zip(variants, run(model, variants, gradient=True), strict=True):
        judge(oracle(architecture), variant, outcome)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-chinese"])
def test_real_models_equal_the_oracle(real, oracle, name):
    model, rng = real(name), random.Random(1)
    batch = Batch(model, encode(model, FACTS[:1]))
    batch.keep_trunk()
    variants = [random_variant(model, batch.prompts[0], rng) for _ in range(3)]
    for variant, outcome in zip(variants, batch.run(variants, gradient=True), strict=True):
        judge(oracle(name), variant, outcome)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_variants_packed_behind_one_prefix_equal_the_oracle(tiny, oracle, architecture):
    model = tiny(architecture)
    assert model.shares_prefix == (architecture not in MASKED)
    variants = [
        Variant(p, [Change("neurons", n % 3, p.answer, [n], 0.0)], [Read("neurons", n % 3, p.answer)])
        for p, count in zip(encode(model, FACTS[:2]), (23, 40), strict=True)
        for n in range(count)
    ]
    outcomes = run(model, variants, gradient=True)
    for variant, outcome in list(zip(variants, outcomes, strict=True))[::7]:
        judge(oracle(architecture), variant, outcome)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom", "roberta"])
def test_outcomes_depend_on_neither_batching_nor_shortcuts(tiny, architecture):
    model, rng = tiny(architecture), random.Random(2)
    variants = [random_variant(model, prompt, rng) for prompt in encode(model, FACTS) * 5]
    together = run(model, variants, ranks=True)
    for other in (replace(model, memory=1), replace(model, shares_prefix=False)):
        for expected, found in zip(together, run(other, variants, ranks=True), strict=True):
            assert found.logprob == pytest.approx(expected.logprob, abs=1e-4)
            assert found.prediction == expected.prediction


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_cut_source_has_no_effect_on_its_readers(tiny, architecture):
    model = tiny(architecture)
    prompt = encode(model, FACTS[1])[0]
    noise = torch.zeros(len(prompt), model.d_model)
    noise[list(prompt.subject)] = torch.linspace(-1, 1, model.d_model)
    others = [position for position in range(len(prompt)) if position not in prompt.subject]
    cuts = [Cut(layer, others, prompt.subject) for layer in range(model.n_layers)]
    pair = (prompt, replace(prompt, noise=noise))
    clean, noisy = run(model, [Variant(p) for p in pair])
    assert abs(clean.logprob - noisy.logprob) > 1e-3
    clean, noisy = run(model, [Variant(p, cuts=cuts) for p in pair])
    assert clean.logprob == pytest.approx(noisy.logprob, abs=1e-5)


def test_cuts_stay_with_their_own_variant_in_a_shared_row(tiny):
    model = tiny("llama")
    prompt = encode(model, FACTS[2])[0]
    variants = [Variant(prompt, cuts=[Cut(1, prompt.answer, [source])]) for source in range(len(prompt))]
    alone = [run(model, [variant])[0].logprob for variant in variants]
    assert [outcome.logprob for outcome in run(model, variants)] == pytest.approx(alone, abs=1e-4)
    assert len(set(alone)) > 3


def test_an_objective_replaces_the_answer(tiny, oracle):
    model = tiny("gpt2")
    prompt = encode(model, FACTS[3])[0]
    reads = every_layer(model, prompt.answer, "neurons")
    own, plain = run(
        model,
        [Variant(prompt, reads=reads, objective=o) for o in (lambda _, x: x[0, 7], None)],
        gradient=True,
    )
    for outcome, asked in ((own, replace(prompt, targets=(7,))), (plain, prompt)):
        expected = oracle("gpt2").read(asked)[1][:, list(prompt.answer)]
        torch.testing.assert_close(torch.stack(outcome.gradients), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "bloom"])
def test_the_middle_of_a_block_plus_its_ffn_is_its_output(tiny, architecture):
    batch = Batch(tiny(architecture), encode(tiny(architecture), FACTS[0]))
    middle, ffn, output = (read_site(batch, "all", site)[0] for site in ("middle", "ffn", "residual"))
    torch.testing.assert_close(middle + ffn, output, atol=1e-4, rtol=1e-4)


def test_scan_shows_every_position(tiny, oracle):
    model, seen = tiny("bert"), {}
    prompts = encode(model, FACTS)
    scan(model, prompts, lambda rows, layer, x: seen.update(zip(rows, x, strict=True)), layers=[2])
    for prompt in prompts:
        expected = oracle("bert").read(prompt)[0][2]
        torch.testing.assert_close(seen[prompt][: len(prompt)], expected, atol=1e-4, rtol=1e-4)
