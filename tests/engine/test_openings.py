import random
from dataclasses import replace

import pytest
import torch

import ffnmem
from ffnmem import Fact, Scale
from ffnmem.engine.batches import Batch, batches, run
from ffnmem.engine.forward import Pass
from ffnmem.engine.schedule import keeping_openings
from ffnmem.engine.variants import Change, Cut, Read, Variant
from ffnmem.model.prompts import encode
from tests.engine.test_batches import random_variant

OPENING = "Please read each of these lines with care, and then say what comes next in it. "
LINES = ["The capital of [X] is", "The capital city of [X] is called", "People in [X] speak", "[X] lies in"]
FACTS = [
    Fact(lead + line, answer, subject=subject)
    for lead in (OPENING, OPENING[:40] + ". ")
    for line in LINES
    for subject, answer in {"France": "Paris", "Peru": "Lima", "New Zealand": "Wellington"}.items()
]


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass, padding included."""
    counts, block = [], Pass._block

    def counting(self, own, hidden, *rest):
        if own.layer == self.model.n_layers - 1:
            counts.append(hidden.shape[0] * hidden.shape[1])
        return block(self, own, hidden, *rest)

    monkeypatch.setattr(Pass, "_block", counting)
    return counts


def varied(model, prompt, rng):
    """Nothing, a scaling of every position, or changes, reads or cuts anywhere."""
    at_answer = [Read("neurons", 1, prompt.answer)]
    everywhere = Change("neurons", 0, range(len(prompt)), [rng.randrange(2), 5], rng.choice([0.0, 3.0]))
    return rng.choice(
        [
            Variant(prompt, reads=at_answer),
            Variant(prompt, [everywhere], at_answer),
            Variant(prompt, [replace(everywhere, positions=range(rng.randrange(1, 20)))], at_answer),
            Variant(prompt, reads=at_answer, cuts=[Cut(1, prompt.answer, range(rng.randrange(20)))]),
            random_variant(model, prompt, rng),
        ]
    )


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom", "bert"])
@pytest.mark.parametrize("way", ["plain", "trunk", "kept", "in force"])
def test_sharing_openings_and_rows_changes_no_outcome(tiny, architecture, way):
    model, rng = tiny(architecture), random.Random(way)
    prompts = encode(model, FACTS)
    variants = [varied(model, prompt, rng) for prompt in prompts * 2]
    alone = replace(model, shares_prefix=False, shares_rows=False, shares_layers=False)
    forced = [Scale([(0, 1), (1, 2)], -2.0), Scale([(1, 3)], 9.0, at="subject")] * (way == "in force")
    with ffnmem.applied(model, forced):
        expected = run(alone, variants, gradient=True)
        with keeping_openings(model, prompts[::5] if way == "kept" else []):
            batch = Batch(model, prompts)
            if way == "trunk":
                batch.run(map(Variant, prompts), keep=True)
            found = batch.run(variants, gradient=True)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-4)
        torch.testing.assert_close(ours.values, theirs.values, atol=2e-4, rtol=1e-3)
        torch.testing.assert_close(ours.gradients, theirs.gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("verb", ["score", "attribute", "ablate"])
def test_a_shared_opening_is_computed_once(tiny, computed, verb):
    model, options = tiny("llama"), {"attribute": {"method": "gradient"}, "ablate": {"neurons": [(0, 1)]}}
    subjects = [fact.subject for fact in ffnmem.load_facts("bundled", language="en", limit=30)]

    def tokens(lead):
        facts = [Fact(lead + "[X] lies in", "a", subject=name) for name in dict.fromkeys(subjects)]
        computed.clear()
        getattr(ffnmem, verb)(model, facts, **options.get(verb, {}))
        return sum(computed)

    assert tokens(OPENING) < tokens(". ") + 4 * len(model.vocabulary.split(OPENING)[0])


def test_a_kept_opening_is_not_computed_again(tiny, computed):
    model = tiny("llama")
    first, second = encode(model, FACTS[:2])
    with keeping_openings(model, [first]):
        computed.clear()
        run(model, [Variant(second)])
    assert computed == [len(second) - second.subject[0]]


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_prompts_of_unlike_lengths_need_little_padding(tiny, computed, architecture):
    model = replace(tiny(architecture), shares_prefix=False)
    prompts = encode(model, ffnmem.load_facts("bundled", language="en", limit=20))
    computed.clear()
    run(model, list(map(Variant, prompts)))
    assert sum(computed) < 1.1 * sum(map(len, prompts))


def test_a_batch_has_room_for_its_logits(tiny):
    model = replace(tiny("gpt2"), memory=2**24)
    vars(model)["n_logits"] = 50_000
    for batch in batches(model, encode(model, FACTS * 4)):
        assert 4 * model.n_logits * sum(len(prompt.answer) for prompt in batch.prompts) <= model.memory


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "gemma2", "bloom"])
@pytest.mark.parametrize("at", ["subject", "all"])
def test_text_after_a_shared_opening_is_what_each_prompt_gives_alone(tiny, architecture, at):
    model, facts = tiny(architecture), FACTS[:12]
    change = Scale([(layer, n) for layer in (0, 1) for n in range(20)], -20.0, at=at)
    together = ffnmem.generate(model, facts, change, max_tokens=4)
    alone = ffnmem.generate(replace(model, shares_prefix=False), facts, change, max_tokens=4)
    assert together.equals(alone)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_a_users_hook_finds_each_position_in_its_own_column(tiny, architecture):
    model, facts = tiny(architecture), FACTS + [Fact(f"Far {'off ' * n}is", "a") for n in range(9)]

    def silence(x, hook):
        return x * (torch.arange(x.shape[1]) != 1)[:, None]

    with model.bridge.hooks(fwd_hooks=[("blocks.0.mlp.out.hook_in", silence)]):
        found = ffnmem.score(model, facts)["logprob"]
    expected = ffnmem.ablate(model, facts, [(0, n) for n in range(model.n_neurons)], at=[1])
    assert found.to_numpy() == pytest.approx(expected["logprob_after"].to_numpy(), abs=1e-4)
    assert (found - expected["logprob_before"]).abs().max() > 1e-3
