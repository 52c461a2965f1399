"""Interventions as values: heads, margins, aliases, places and generation, against plain `transformers`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import ffnmem
from ffnmem import Block, Fact, Patch, Scale, Span
from ffnmem.model.prompts import encode
from tests.oracle import scaled
from tests.tiny import ARCHITECTURES, MASKED

FACT = Fact("We know that the capital of France is", "Paris", subject="France")
SOURCE = Fact("We know that the capital of Spain is", "Madrid", subject="Spain")
CONTESTED = [replace(FACT, against="New York"), replace(FACT, answer="North America", against="in")]
NEURONS = [(layer, neuron) for layer in range(3) for neuron in range(layer, 48, 3)]
HEADS = pd.DataFrame({"layer": [0, 1, 1], "head": [2, 0, 3]})
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def channels(heads):
    return [(layer, 8 * head + n) for layer, head in heads[["layer", "head"]].to_numpy() for n in range(8)]


def alone(model, fact):
    return [encode(model, fact.with_answer(answer))[0] for answer in (fact.answer, fact.against)]


def test_equal_interventions_are_equal_and_hash_alike():
    table = pd.DataFrame(NEURONS, columns=["layer", "neuron"])
    values = [
        Scale(NEURONS),
        Scale(table),
        Scale(NEURONS, 2),
        Scale(NEURONS, at=[2, 1]),
        Scale(NEURONS, at=(1, 2)),
    ]
    values += [Patch(HEADS, SOURCE, at=Span("of")), Block(layers=[1]), Block(layers=1)]
    assert len(set(values)) == 5
    with pytest.raises(AttributeError):
        values[0].factor = 3


@every_architecture
def test_heads_equal_the_oracle(tiny, oracle, architecture):
    model, judge = tiny(architecture), oracle(architecture)
    prompt, donor = encode(model, [FACT, SOURCE])
    everywhere = range(len(prompt))
    for table, factor in ((ffnmem.ablate(model, FACT, HEADS), 0), (ffnmem.amplify(model, FACT, HEADS), 2)):
        expected = judge.of(prompt, scaled(channels(HEADS), everywhere, factor, site="channels"))
        assert table["logprob_after"][0] == pytest.approx(expected.item(), abs=1e-4)

    shift = judge.read(donor, "channels")[0][:, donor.subject[-1]]
    expected = judge.of(prompt, scaled(channels(HEADS), prompt.subject[-1:], shift=shift, site="channels"))
    patched = ffnmem.patch(model, FACT, SOURCE, HEADS, at="subject_last")
    assert patched["logprob_after"][0] == pytest.approx(expected.item(), abs=1e-4)

    ranked = ffnmem.attribute(model, FACT, unit="head", top_k=None)
    hooks = (scaled(channels(ranked[n : n + 1]), prompt.answer, site="channels") for n in range(12))
    np.testing.assert_allclose(
        ranked["score"], [judge.of(prompt) - judge.of(prompt, own) for own in hooks], atol=1e-4
    )
    products = torch.mul(*judge.read(prompt, "channels"))[:, list(prompt.answer)].sum(1).view(3, 4, 8).sum(-1)
    np.testing.assert_allclose(
        ranked["estimate"], products.numpy()[ranked["layer"], ranked["head"]], atol=1e-4
    )


@pytest.mark.parametrize("method", ["activation", "relp", "direct", "integrated_gradients"])
def test_the_other_methods_rank_heads(tiny, method):
    table = ffnmem.attribute(tiny("llama"), FACT, unit="head", method=method, top_k=None)
    assert len(table.drop_duplicates(["layer", "head"])) == table["score"].nunique() == 12


@every_architecture
@pytest.mark.parametrize("fact", CONTESTED, ids=["longer rival", "shorter rival"])
def test_margins_equal_the_oracle(tiny, oracle, architecture, fact):
    model, judge = tiny(architecture), oracle(architecture)
    own, rival = alone(model, fact)

    def margin(pairs=(), at="all"):
        first, second = (judge.of(p, scaled(pairs, p.positions(at))).item() for p in (own, rival))
        return first - second

    assert ffnmem.score(model, fact)["margin"][0] == pytest.approx(margin(), abs=1e-4)
    assert ffnmem.ablate(model, fact, NEURONS)["margin_after"][0] == pytest.approx(margin(NEURONS), abs=1e-4)
    best = ffnmem.attribute(model, fact, top_k=3)
    falls = [margin() - margin([pair], "answer") for pair in best[["layer", "neuron"]].to_numpy()]
    np.testing.assert_allclose(best["score"], falls, atol=2e-4)
    first, second = (torch.mul(*judge.read(p))[:, list(p.answer)].sum(1) for p in (own, rival))
    np.testing.assert_allclose(
        best["estimate"], (first - second).numpy()[best["layer"], best["neuron"]], atol=2e-4
    )


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
@pytest.mark.parametrize("fact", CONTESTED, ids=["longer rival", "shorter rival"])
def test_every_effect_on_a_margin_is_the_difference_of_the_two_answers(tiny, architecture, fact):
    model, fact = tiny(architecture), replace(fact, id="one")

    def check(verb, column, plain=None, keys=()):
        answers = (fact, fact.with_answer(fact.answer), fact.with_answer(fact.against))
        both, own, rival = (verb(f).sort_values(list(keys), kind="stable").reset_index() for f in answers)
        np.testing.assert_allclose(both[column], own[plain or column] - rival[plain or column], atol=3e-4)

    for method in ("ablation", "relp", "direct", "logprob_increase"):
        check(
            lambda f, m=method: ffnmem.attribute(model, f, method=m, top_k=None),
            "score",
            keys=["layer", "neuron"],
        )
    check(lambda f: ffnmem.logit_lens(model, f), "gain")
    check(lambda f: ffnmem.logit_lens(model, f), "margin", "logprob")
    check(lambda f: ffnmem.knock_out(model, f), "margin_after", "logprob_after")
    check(lambda f: ffnmem.patch(model, f, SOURCE, NEURONS), "margin_after", "logprob_after")
    check(lambda f: ffnmem.trace(model, f, samples=2, at="subject"), "effect", "log_effect")
    check(lambda f: ffnmem.trace(model, f, swap="Spain", at="subject"), "effect", "log_effect")
    check(
        lambda f: ffnmem.trace_neurons(model, f, NEURONS, top_k=None, samples=1),
        "effect",
        "log_effect",
        ["layer", "neuron"],
    )
    integral = ffnmem.attribute(model, fact, method="integrated_gradients", top_k=None, tolerance=0.002)
    zeroed = ffnmem.ablate(model, fact, [(1, n) for n in range(48)], at="answer").iloc[0]
    assert integral.query("layer == 1")["score"].sum() == pytest.approx(
        zeroed["margin_before"] - zeroed["margin_after"], abs=0.05
    )


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_aliases_add_up_and_no_path_counts_twice(tiny, architecture):
    model, answers = tiny(architecture), ["New", "Paris", "New York"]
    apart = ffnmem.ablate(model, [FACT.with_answer(answer) for answer in answers], NEURONS)
    fact = replace(FACT, answer="New York", aliases=answers)
    counted = apart if model.masked else apart[:2]
    together = ffnmem.ablate(model, fact, NEURONS)
    np.testing.assert_allclose(
        together[["prob_before", "prob_after"]].sum(), counted[["prob_before", "prob_after"]].sum(), rtol=1e-3
    )
    best = ffnmem.attribute(model, fact, method="gradient", top_k=1)
    nudged = ffnmem.amplify(model, fact, best, at="answer", factor=1.01).iloc[0]
    assert nudged["logprob_after"] - nudged["logprob_before"] == pytest.approx(
        best["score"][0] / 100, rel=0.05
    )


def greedy(judge, model, prompt, hooks_for, length):
    """One plain pass for each token. `hooks_for` gets the ids and the answer positions."""
    size = len(model.vocabulary.tokenizer)
    if judge.masked:
        ids = list(prompt.ids)
        for position in prompt.answer:
            ids[position] = int(judge.log_probs(ids, [position], hooks_for(ids, prompt.answer))[0].argmax())
        return model.vocabulary.text([ids[position] for position in prompt.answer]).strip()
    ids, start = list(prompt.ids[: prompt.answer[0] + 1]), prompt.answer[0]
    for _ in range(length):
        token = int(judge.log_probs(ids, [-1], hooks_for(ids, range(start, len(ids))))[0, :size].argmax())
        if token == judge.tokenizer.eos_token_id:
            break
        ids.append(token)
    return judge.tokenizer.decode(ids[start + 1 :])


@every_architecture
@pytest.mark.parametrize("at", ["all", "answer", "subject"])
def test_generation_equals_the_oracle(tiny, oracle, architecture, at):
    model, judge = tiny(architecture), oracle(architecture)
    facts = [FACT.with_answer("North America"), Fact("In Spain they speak", "New York", subject="Spain")]
    table = ffnmem.generate(model, facts, [Scale(NEURONS, -2, at=at), Scale(HEADS, at=at)], max_tokens=6)
    for prompt, row in zip(encode(model, facts), table.itertuples(), strict=True):

        def hooks(ids, answer, prompt=prompt):
            positions = {"all": range(len(ids)), "answer": answer, "subject": prompt.subject}[at]
            return scaled(NEURONS, positions, -2) + scaled(channels(HEADS), positions, site="channels")

        assert row.before == greedy(judge, model, prompt, lambda *_: [], 6)
        assert row.after == greedy(judge, model, prompt, hooks, 6)
    assert at == "subject" or (table["before"] != table["after"]).any()


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in MASKED])
def test_blocked_and_patched_text_is_what_the_engine_predicts(tiny, architecture):
    from ffnmem.engine.batches import run
    from ffnmem.engine.decoding import continuations
    from ffnmem.engine.variants import Variant

    model = tiny(architecture)
    prompts = encode(model, [FACT, Fact("In Spain", "it", subject="Spain")])
    seen = [continuations(model, prompts, 6)]
    for change in (Block(), Block(at="all", layers=1), Patch(NEURONS, SOURCE), ffnmem.erase(model, NEURONS)):
        with ffnmem.applied(model, change):
            texts = continuations(model, prompts, 6)
            for prompt, ids in zip(prompts, texts, strict=True):
                start = prompt.answer[0]
                answer = tuple(range(start, start + len(ids)))
                forced = replace(
                    prompt, ids=(*prompt.ids[: start + 1], *ids[:-1]), answer=answer, targets=tuple(ids)
                )
                log_probs = run(model, [Variant(forced)], distribution=True)[0].log_probs
                assert log_probs[:, : len(model.vocabulary.tokenizer)].argmax(1).tolist() == ids
        seen.append(texts)
    assert len(set(map(str, seen))) > 1


def test_texts_are_generated_from_as_they_stand(tiny):
    model = tiny("gpt2")
    table = ffnmem.generate(
        model, [FACT.prompt, FACT, "d = {} [Y]"], Scale(NEURONS, 9, at="answer"), max_tokens=4
    )
    assert table.iloc[0][["before", "after"]].tolist() == table.iloc[1][["before", "after"]].tolist()
    with pytest.raises(ValueError, match="Only a Fact has a subject"):
        ffnmem.generate(model, FACT.prompt, Block())
    two = ffnmem.generate(tiny("bert"), ["It is in [MASK] [MASK].", Fact("It is in", "North America")])
    assert two["before"][0] == two["before"][1] == two["after"][0]


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "bert"])
def test_every_verb_sees_what_is_applied(tiny, architecture):
    model = tiny(architecture)
    verbs = [
        lambda: ffnmem.attribute(model, FACT, top_k=5),
        lambda: ffnmem.activations(model, FACT, at="all", top_k=200),
        lambda: ffnmem.trace(model, FACT, samples=1),
        lambda: ffnmem.amplify(model, FACT, NEURONS[:20]),
        lambda: ffnmem.find_triggers(model, [(2, 0)], ["Paris lies in France and Rome does not."], top_k=2),
        lambda: ffnmem.logit_lens(model, FACT),
    ]
    with ffnmem.applied(model, Scale(NEURONS[:16])):
        found = [verb() for verb in verbs]
    with ffnmem.applied(model, ffnmem.erase(model, NEURONS[:16])):
        expected = [verb() for verb in verbs]
    # An erased neuron still fires, where a scaled one doesn't.
    assert found.pop(1).merge(pd.DataFrame(NEURONS[:16], columns=["layer", "neuron"])).empty
    for table, other in zip(found, expected[:1] + expected[2:], strict=True):
        pd.testing.assert_frame_equal(table, other, atol=2e-4)
    assert not found[0].equals(verbs[0]())


def test_a_list_acts_in_order(tiny):
    model = tiny("llama")

    def after(change):
        return ffnmem.measure(model, FACT, change)["logprob_after"][0]

    assert after([Scale(NEURONS, 2), Scale(NEURONS, 3)]) == pytest.approx(after(Scale(NEURONS, 6)), abs=1e-4)
    patch = Patch(NEURONS, SOURCE, at="all")
    assert after([patch, Scale(NEURONS)]) == pytest.approx(after(Scale(NEURONS)), abs=1e-4)
    assert after([Scale(NEURONS), patch]) == pytest.approx(after(patch), abs=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_a_span_and_its_positions_name_the_same_place_in_every_verb(tiny, architecture):
    model = tiny(architecture)
    positions = encode(model, FACT)[0].subject
    for verb in (
        lambda at: ffnmem.ablate(model, FACT, NEURONS, at=at),
        lambda at: ffnmem.attribute(model, FACT, at=at, top_k=3, by_position=True),
        lambda at: ffnmem.trace(model, FACT, at=at, samples=1),
        lambda at: ffnmem.trace_neurons(model, FACT, at=at, samples=1, top_k=2),
        lambda at: ffnmem.against_chance(model, FACT, NEURONS, at=at, sizes=3, samples=2),
        lambda at: ffnmem.knock_out(model, FACT, sources=at),
        lambda at: ffnmem.patch(model, FACT, replace(FACT, prompt="So France has"), NEURONS, at=at),
    ):
        expected = verb("subject")
        pd.testing.assert_frame_equal(verb(Span("France")), expected)
        pd.testing.assert_frame_equal(verb(iter(positions)), expected)
        for wrong, cause in ((Span("Lyon"), "Lyon"), (Span("Paris"), "Paris"), ([99], "99"), ([-1], "-1")):
            with pytest.raises(ValueError, match=cause):
                verb(wrong)


def test_rows_for_one_of_several_facts_are_not_shared(tiny, tmp_path):
    model = tiny("gpt2")
    facts = [FACT, Fact("[Y] is the capital of Spain", "Madrid", subject="Spain")]
    run = ffnmem.Run(tmp_path)
    for verb, options in ((ffnmem.locate, {"method": "gradient"}), (ffnmem.attribute, {})):
        for table in (verb(model, facts, **options), run.table("t", verb, model, facts, **options)):
            assert set(table["fact"]) == {FACT.id}
            with pytest.raises(ValueError, match="no rows for"):
                ffnmem.ablate(model, [FACT, SOURCE], table)
        assert len(ffnmem.ablate(model, [FACT, SOURCE], verb(model, FACT, **options))) == 2


def test_blocking_an_opening_subject_spares_the_attention_sink(real):
    model = real("openai-community/gpt2")
    idle = Fact("Paris said that one, two, three, four,", "five", subject="Paris")
    table = ffnmem.knock_out(model, idle)
    assert table["prob_after"].min() > 0.8 * table["prob_before"][0] > 0.5
    assert ffnmem.knock_out(model, idle, sources=[0])["prob_after"].min() < 0.1
    needed = ffnmem.measure(model, Fact("Paris is the capital of", "France", subject="Paris"), Block()).iloc[
        0
    ]
    assert needed["prob_after"] < 0.2 * needed["prob_before"]


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_the_top_layer_gives_back_a_whole_answer_of_several_tokens(tiny, architecture):
    table = ffnmem.trace(tiny(architecture), FACT.with_answer("North America"), sites="residual", samples=1)
    top = table.query("layer == 2 and role == 'last'")
    np.testing.assert_allclose(top["prob"], top["prob_clean"], rtol=1e-3)
