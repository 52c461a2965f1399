"""Each method rewrites what it should, where it should, and optimises what plain `transformers` would."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ffnmem
from ffnmem import Fact, Rewrite
from ffnmem.editing import neuron_edit as values
from ffnmem.editing import targets
from ffnmem.editing.covariance import Ordinary
from ffnmem.editing.keys import Reading, read_keys
from ffnmem.editing.lookalikes import Lookalikes
from ffnmem.editing.neighbors import is_held_out
from ffnmem.editing.rome_memit import RETRY
from ffnmem.editing.training_prompts import lessons, write_at
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.model.prompts import first_prompt
from ffnmem.model.screening import Screen
from tests import planted
from tests.tiny import ARCHITECTURES

CORPUS = bundled_corpus()[:4]
QUICK = {"corpus": CORPUS, "prefixes": 2, "steps": 6}
FRANCE = Rewrite(Fact("The capital of [X] is", "Paris", subject="France"), "New Delhi")
CHINESE = Rewrite(Fact("这个[X]的首都是", "巴黎", subject="法国"), "伦敦")
NEURONS = [(0, 3), (0, 11), (0, 20), (1, 5), (1, 30), (2, 8)]
FARM_TEXT = [" ".join(planted.WORDS[start::step]) for start in range(3) for step in (1, 2, 3)] + [
    f"{prompt} {fact.answer}" for fact in planted.FACTS for prompt in fact.prompts[:2]
]


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    return ffnmem.load_model(planted.save(tmp_path_factory.mktemp("farm")))


def regrown(fact):
    return Rewrite(fact, planted.FRUITS[planted.FRUITS.index(fact.answer) - 1])


def gain(model, edit, rewrite):
    before = ffnmem.score(model, rewrite.new_fact)["logprob"][0]
    with edit.applied(model):
        return ffnmem.score(model, rewrite.new_fact)["logprob"][0] - before


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_method_raises_a_long_answer_to_a_chinese_subject_in_mid_prompt(tiny, architecture):
    model = tiny(architecture)
    weights = model.weights_hash()
    for options in ({"method": "rome"}, {"method": "memit"}, {"method": "neurons", "neurons": NEURONS}):
        # Adam's step grows with the clamp, and a long one overshoots in a random model.
        clamp = {} if "neurons" in options else {"clamp": 1.0}
        edit = ffnmem.edit(model, CHINESE, **QUICK, **options, **clamp)
        assert model.weights_hash() == weights
        assert gain(model, edit, CHINESE) > 0.1, options


@pytest.mark.parametrize("method", ["rome", "memit", "neurons"])
def test_a_planted_fact_is_rewritten_in_unseen_wordings_and_other_subjects_keep_theirs(farm, method):
    rewrite = regrown(planted.FACTS[9])
    where = {"neurons": planted.neurons(rewrite.fact)} if method == "neurons" else {"layers": planted.LAYER}
    edit = ffnmem.edit(farm, rewrite, method=method, corpus=FARM_TEXT, prefixes=2, **where)
    others = [fact for fact in planted.FACTS if fact.subject != rewrite.fact.subject]
    with edit.applied(farm):
        assert ffnmem.score(farm, rewrite.new_fact)["correct"].all()
        assert ffnmem.score(farm, others)["correct"].all()
    assert not edit.failed


def test_many_facts_at_once_with_two_about_one_subject(farm):
    rewrites = [regrown(planted.FACTS[number]) for number in (0, 1, 12, 31, 50)]
    edit = ffnmem.edit(farm, rewrites, method="memit", layers=planted.LAYER, corpus=FARM_TEXT, prefixes=2)
    assert [len(update.values) for update in edit.updates.values()] == [4]
    with edit.applied(farm):
        assert ffnmem.score(farm, [rewrite.new_fact for rewrite in rewrites])["correct"].all()


def test_a_prompt_that_the_mean_key_misses_gets_the_whole_shift_under_its_own_key(tiny):
    model = tiny("gpt2")
    [lesson] = lessons(Ordinary(model, CORPUS), [FRANCE], prefixes=2, seed=0)
    update = ffnmem.edit(model, FRANCE, clamp=0.1, **QUICK).updates[1]
    bare, *prefixed = torch.cat(read_keys(model, [Reading(p, [write_at(p)]) for p in lesson.prompts], [1]))[
        :, 0
    ]
    keys = torch.stack([(bare + sum(prefixed)) / 3, bare])
    assert torch.equal(*update.values)
    torch.testing.assert_close(keys @ update.keys, torch.eye(2), atol=0.02, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_each_of_memits_layers_gives_the_mean_key_its_own_shift(tiny, architecture):
    model = tiny(architecture)
    [lesson] = lessons(Ordinary(model, CORPUS), [FRANCE], prefixes=2, seed=0)
    # A random model never takes the edit, so the shifts are those of the second try.
    [[shifts]] = targets.find_shifts(Screen(model), [lesson], [0, 1], clamp=RETRY, steps=6)
    edit = ffnmem.edit(model, FRANCE, method="memit", layers=[0, 1], clamp=1.0, caution=0.0, **QUICK)
    for layer, update in edit.updates.items():
        written = update.activations[0] @ update.keys @ update.values
        torch.testing.assert_close(written, shifts[layer], atol=0.05 * shifts[layer].abs().max(), rtol=0)


def test_an_edit_above_the_layer_that_reads_the_subject_is_reported_as_failed(farm, caplog):
    rewrite = regrown(planted.FACTS[0])
    edit = ffnmem.edit(farm, rewrite, layers=3, corpus=FARM_TEXT, steps=3)
    assert edit.failed == (rewrite.fact.id,)
    assert "didn't take" in caplog.text


def test_located_neurons_are_the_default(farm):
    rewrite = regrown(planted.FACTS[9])
    edit = ffnmem.edit(farm, rewrite, method="neurons", k=3, corpus=FARM_TEXT)
    changed = {(layer, int(n)) for layer, update in edit.updates.items() for n in update.neurons}
    assert changed == set(planted.neurons(rewrite.fact))
    assert not edit.failed


def plain_loss(judge, lesson, hooks_of):
    """The answer's loss and the papers' whole loss, one whole pass a prompt."""
    loss = sum(-judge.of(p, hooks_of(p)) / len(p.targets) for p in lesson.prompts) / len(lesson.prompts)
    [essence] = lesson.essence
    before, now = (judge.log_probs(essence.ids, essence.answer, hooks) for hooks in ([], hooks_of(essence)))
    return loss, loss + 0.0625 * (now.exp() * (now - before)).sum(1).mean()


def slopes_at_random_rows(monkeypatch, module, model, **options):
    """The rows, loss and gradient that a method gives to the optimiser, and the lesson that it learns."""
    seen = []

    def probe(slopes, radius, owner, width, steps):
        rows = torch.randn(len(radius), width, generator=torch.Generator().manual_seed(0))
        seen.extend([rows, *slopes(rows, torch.tensor([True]))])
        return rows

    monkeypatch.setattr(module, "descend", probe)
    ffnmem.edit(model, FRANCE, **QUICK, **options)
    return (
        seen[0].requires_grad_(),
        *seen[1:3],
        lessons(Ordinary(model, CORPUS), [FRANCE], prefixes=2, seed=0)[0],
    )


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bert"])
def test_the_targets_loss_and_gradient_are_those_of_whole_passes(tiny, oracle, monkeypatch, architecture):
    rows, loss, gradient, lesson = slopes_at_random_rows(monkeypatch, targets, tiny(architecture), layers=1)

    def hooks_of(prompt):
        at_subject = torch.eye(len(prompt))[prompt.subject[-1], :, None]
        return [("ffn", 1, lambda x: x + at_subject * rows)]

    answer, expected = plain_loss(oracle(architecture), lesson, hooks_of)
    assert loss.item() == pytest.approx(answer.item(), abs=1e-4)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, rows)[0], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_the_values_loss_and_gradient_are_those_of_whole_passes(tiny, oracle, monkeypatch, architecture):
    neurons = NEURONS[3:]
    found = slopes_at_random_rows(monkeypatch, values, tiny(architecture), method="neurons", neurons=neurons)
    rows, loss, gradient, lesson = found
    hooks, seen = [], []
    for (layer, neuron), row in zip(neurons, rows, strict=True):
        hooks.append(("neurons", layer, lambda x: seen.append(x) or x))
        hooks.append(("ffn", layer, lambda x, neuron=neuron, row=row: x + seen[-1][..., neuron, None] * row))
    answer, expected = plain_loss(oracle(architecture), lesson, lambda prompt: hooks)
    assert loss.item() == pytest.approx(answer.item(), abs=1e-4)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, rows)[0], atol=1e-4, rtol=1e-3)


def test_the_swap_adds_the_papers_vector_to_the_given_values_in_the_given_layers(tiny, oracle):
    model, plain = tiny("bert"), oracle("bert")
    rewrite = Rewrite(FRANCE.fact, "Rome")
    new, old = plain.model.get_input_embeddings().weight[
        plain.tokenizer.convert_tokens_to_ids(["Rome", "Paris"])
    ]
    expected = model.values(1).clone()
    expected[[5, 30]] += expected[[5, 30]].norm(dim=1, keepdim=True) * (
        8 * new / new.norm() - old / old.norm()
    )
    edit = ffnmem.edit(model, rewrite, method="swap", neurons=NEURONS, layers=1)
    assert edit.layers == [1]
    with edit.applied(model):
        torch.testing.assert_close(model.values(1), expected)


def test_paraphrases_and_neighbours_take_no_part_and_the_seed_does(tiny):
    tested = Rewrite(
        replace(FRANCE.fact, paraphrases=["[X] is ruled from"]), "New Delhi", neighbors=["Spain is"]
    )
    plain, same, other = (
        ffnmem.edit(tiny("gpt2"), rewrite, seed=seed, **QUICK).updates[1]
        for rewrite, seed in ((FRANCE, 0), (tested, np.int64(0)), (FRANCE, 1))
    )
    assert torch.equal(plain.keys @ plain.values, same.keys @ same.values)
    assert not torch.equal(plain.keys, other.keys)


def test_nothing_is_written_at_a_texts_first_position(farm):
    rewrite = Rewrite(Fact("[X] now grows", "figs", subject="Ada"), "pears")
    [lesson] = lessons(Ordinary(farm, FARM_TEXT), [rewrite], prefixes=2, seed=0)
    assert [len(site) for site in lesson.sites] == [2, 1]
    assert all(write_at(prompt) > 0 for prompt in (*lesson.prompts, *lesson.essence))


@pytest.mark.parametrize(
    ("subject", "endings"),
    [("法国", ["国"]), ("澳大利亚", ["亚", "利亚", "大利亚"]), ("New Delhi", [" Delhi"])],
)
def test_lookalikes_share_each_ending_of_the_subject(real, subject, endings):
    model = real("openai-community/gpt2" if subject.isascii() else "google-bert/bert-base-chinese")
    names = Lookalikes(model).of(first_prompt(model, Fact("[X]", "1", subject=subject)), 24)
    assert len(set(names) - {subject}) == 24
    assert {max(filter(name.endswith, endings), key=len) for name in names} == set(endings)


def test_marks_in_the_corpus_stay_out_of_the_prompts(tiny):
    corpus = ["[X] {} [Y] [MASK] <mask> and more words follow here"]
    [lesson] = lessons(Ordinary(tiny("gpt2"), corpus), [FRANCE], prefixes=2, seed=0)
    assert [prompt.text.count("France") for prompt in lesson.prompts] == [1, 1, 1]


def test_half_precision(tiny_folder):
    model = ffnmem.load_model(tiny_folder("llama"), dtype="bfloat16")
    for options in ({"method": "memit"}, {"method": "neurons", "neurons": NEURONS}):
        assert gain(model, ffnmem.edit(model, FRANCE, **QUICK, **options), FRANCE) > 0.1


@pytest.mark.parametrize(
    ("rewrites", "options", "cause"),
    [
        ([], {}, "No rewrites"),
        (FRANCE.fact, {}, "Expected Rewrite"),
        ([FRANCE, Rewrite(FRANCE.fact, "Rome")], {}, "two new answers"),
        (Rewrite(Fact("The sky is", "blue"), "red"), {}, "Give it subject="),
        (Rewrite(Fact("The sky is", "blue", subject="sea"), "red"), {}, "'sea' is not in"),
        (Rewrite(Fact("[Y] is in [X]", "Paris", subject="France"), "Rome"), {}, "left to right"),
        (FRANCE, {"method": "ROME"}, "Unknown method"),
        (FRANCE, {"layers": 3}, "from 0 to 2"),
        (FRANCE, {"layers": [0, 1]}, "one layer"),
        (FRANCE, {"neurons": NEURONS}, "whole layers"),
        (FRANCE, {"method": "neurons", "neurons": [(0, 1)], "layers": 1}, "None of the neurons"),
        (FRANCE, {"layer": 1}, "Unknown setting"),
        (FRANCE, {"steps": 0}, "steps must be"),
        (FRANCE, {"clamp": float("nan")}, "clamp must be"),
        (FRANCE, {"corpus": []}, "no text"),
    ],
)
def test_a_mistake_is_named(tiny, rewrites, options, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.edit(tiny("gpt2"), rewrites, **{"corpus": CORPUS, **options})


def test_neurons_are_located_against_the_given_controls_that_are_not_held_out(tiny, monkeypatch):
    seen = []

    def locate(model, fact, *, controls, **options):
        seen.extend(controls)
        return ffnmem.locate(model, fact, controls=controls, **options)

    monkeypatch.setattr("ffnmem.editing.methods.locate", locate)
    fact, *controls = ffnmem.load_facts("bundled", language="en", relations=["capital"], limit=12)
    ffnmem.edit(tiny("gpt2"), ffnmem.Rewrite(fact, "Nowhere"), method="swap", k=2, controls=controls)
    preserved = [control for control in controls if not is_held_out(control.subject)]
    assert 0 < len(preserved) < len(controls)
    assert seen == preserved
