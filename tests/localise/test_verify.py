from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.localise.controls import Pool, control_facts, pool_of, sharing_controls
from ffnmem.localise.folds import gather
from ffnmem.localise.peers import peers
from ffnmem.localise.rules import Estimate
from ffnmem.localise.swaps import fact_swaps, swap_wordings
from ffnmem.localise.verdict import pooled
from ffnmem.model.prompts import encode
from ffnmem.runs import chunks
from tests import planted
from tests.tracing.plain_trace import put

FACTS = planted.FACTS[:9:4]
LONE = Fact("Marie Curie discovered", "radium", subject="Marie Curie")


@pytest.fixture(scope="module")
def verdict(made):
    return cache(lambda kind: ffnmem.verify(made(kind), FACTS, controls=planted.FACTS, samples=19))


def pairs(table):
    return list(zip(table["layer"], table["neuron"], strict=True))


@pytest.mark.parametrize("method", ["specific", "gradient"])
def test_locate_finds_the_planted_neurons_first(made, method):
    found = ffnmem.locate(made("planted"), FACTS, method=method, controls=planted.FACTS, k=6)
    assert list(found.columns) == ["fact", "layer", "neuron", "score"]
    for fact in FACTS:
        own = pairs(found[found["fact"] == fact.id])
        assert set(own[:3]) == set(planted.neurons(fact))
        assert len(own) == len(set(own)) <= 6


@pytest.mark.parametrize(
    ("kind", "stored", "label"),
    [
        ("planted", {"yes"}, "fact-specific"),
        ("subjects", {"yes", "partly"}, "subject"),
        ("twin", {"no"}, "not localised"),
        ("re-embedded", {"partly"}, "subject"),
        ("blank", {"no"}, "unknown to the model"),
    ],
)
def test_the_verdict_is_the_known_truth(verdict, kind, stored, label):
    assert list(verdict(kind).labels["label"]) == [label] * len(FACTS)
    assert set(verdict(kind).stored["stored"]) <= stored


def test_the_planted_models_answers(verdict):
    def answers(kind):
        return verdict(kind).answers.groupby("question", sort=False)["answer"].agg(set).to_dict()

    assert list(answers("planted")) == [
        "known",
        "in_ffn",
        "beyond_name",
        "few_neurons",
        "own_neurons",
        "routed",
    ]
    assert all(
        answers("planted")[q] == {"yes"} for q in ("known", "in_ffn", "beyond_name", "own_neurons", "routed")
    )
    assert answers("twin")["in_ffn"] == answers("twin")["few_neurons"] == {"no"}
    assert answers("re-embedded")["in_ffn"] == {"yes"}
    # A search that finds nothing doesn't show that nothing is there.
    assert answers("re-embedded")["beyond_name"] == {"unclear"}
    assert (verdict("planted").labels["erase_80"] <= 5).all()
    curves = verdict("planted").curves.query("k == 20").groupby(["curve", "choice"])["share"].mean()
    assert curves[:, "found"].min() > 0.4 > 0.1 > curves[:, "random"].abs().max()


def test_the_sparing_transplant_is_judged_on_two_dozen_distinct_name_prompts(verdict):
    rows = verdict("planted").transplants.query("readout == 'name'")
    assert rows.groupby("fact")["prompt"].nunique().tolist() == [24] * len(FACTS)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_seed_and_the_controls_drawn_leave_the_verdict(made, seed):
    others = [fact for n, fact in enumerate(planted.FACTS) if n < 3 or (n + seed) % 5]
    found = ffnmem.verify(made("planted"), FACTS[0], controls=others, seed=seed, samples=19, baselines=False)
    assert found.sentences[0].startswith(
        "Yes. The FFNs at Farmer Ada carry 100% of what makes the model say apples"
    )
    assert "this fact's own" in found.sentences[0]


def test_a_false_fact_is_unknown(made):
    false = replace(FACTS[0], answer=FACTS[1].answer, id="false")
    assert false.answer != FACTS[0].answer
    found = ffnmem.verify(made("planted"), false, controls=planted.FACTS, k=4, samples=19)
    assert found.sentences[0].startswith("No. The model does not know this fact")


def test_an_answer_from_the_context_gets_no_yes(real):
    fact = Fact("Anna lives in Lisbon. As I said, Anna lives in", "Lisbon", subject="Anna")
    found = ffnmem.verify(
        real("distilbert/distilgpt2"), fact, controls=[LONE], k=4, samples=19, baselines=False
    )
    assert found.sentences[0].startswith("Unclear. The model can copy Lisbon from the prompt")
    assert found.labels["label"][0] == "undecided"


def test_an_interval_that_spans_a_threshold_is_undecided(verdict):
    def label(**harms):
        own = replace(verdict("planted")._findings[FACTS[0].id])
        own._harms.update({kind: Estimate(*harm) for kind, harm in harms.items()})
        return own.label("yes", "yes")

    assert label() == "fact-specific"
    assert label(same_subject=(0.2, 0.1, 0.3)) == label(same_answer=(0.3, 0.2, 0.4)) == "undecided"
    assert label(same_subject=(0.6, 0.5, 0.7), same_answer=(0.8, 0.7, 0.9)) == "subject"
    assert label(same_subject=(0.3, 0.28, 0.4), same_answer=(0.9, 0.8, 1.0)) == "answer"
    assert label(same_relation=(0.6, 0.5, 0.7)) == "relation"
    assert label(unrelated=(0.6, 0.5, 0.7)) == "not localised"


def test_the_ffns_share_tells_the_planted_models_apart(made):
    def shares(kind):
        table = ffnmem.ffn_share(made(kind), FACTS[0], controls=planted.FACTS)
        assert list(table) == ["fact", "readout", "part", "share", "low", "high"]
        return table.set_index(["readout", "part"])["share"].round(1)

    assert shares("planted").tolist() == [1, 1, 0, 0, 0, 0]
    assert shares("twin").tolist() == [0] * 6
    assert shares("re-embedded").tolist() == [1, 1, 0, 1, 1, 0]


def test_the_ffns_share_equals_plain_passes(real, oracle):
    name = "distilbert/distilgpt2"
    model, judge = real(name), oracle(name)
    facts = ffnmem.load_facts("bundled", language="en", relations=["capital"])[:4]
    fact, *others = (replace(own, prompt=own.paraphrases[2], paraphrases=()) for own in facts)
    groups = swap_wordings(Pool(model, others, 0), encode(model, fact))
    swaps = fact_swaps(
        model, [p for own in groups for p in own], peers(Pool(model, others, 0), groups[0][0]), 6
    )

    def margin(swap, prompt, donor=None):
        states = donor and judge.read(donor, "ffn")[0][:, donor.subject[0]]
        hooks = [("ffn", n, partial(put, prompt.subject[0], states[n])) for n in range(1, 6) if donor]
        log_probs = judge.log_probs(prompt.ids, prompt.answer, hooks)[0].detach()
        return float(log_probs[swap.source.targets[0]] - log_probs[swap.own.targets[0]])

    whole = sum(margin(s, s.source) - margin(s, s.base) for s in swaps)
    moved = (whole + sum(margin(s, s.base, s.source) - margin(s, s.source, s.base) for s in swaps)) / 2
    found = ffnmem.ffn_share(model, fact, controls=others).set_index(["readout", "part"])
    assert found.loc[("answer", "later_ffn"), "share"] == pytest.approx(moved / whole, abs=1e-3)


def test_transplanted_neurons_are_the_planted_ones_and_can_spare_the_name(made):
    for spare in (None, "name"):
        found = ffnmem.locate(
            made("planted"), FACTS[0], method="transplant", spare=spare, k=20, controls=planted.FACTS
        )
        assert set(pairs(found)[:3]) == set(planted.neurons(FACTS[0]))
    other = FACTS[0].with_subject("Farmer Ben")
    row = ffnmem.patch(made("planted"), other, FACTS[0], found, at="subject").iloc[0]
    assert row["prob_after"] > 0.4 > 0.02 > row["prob_before"]


def test_planted_neurons_carry_the_answer_to_other_subjects_at_the_subject_alone(verdict):
    rows = verdict("planted").summary.query("choice == 'located'").set_index("test")
    assert rows["loss"]["patch_subject"] < -1 < -0.1 < rows["loss"]["patch_answer"]
    assert rows["abs_change"]["patch_other_facts"] < 0.1


def test_effects_are_those_of_ablate(made, verdict):
    found = verdict("planted")
    for row in found.effects.query(
        "choice == 'located' and test == 'paraphrase' and split == 0"
    ).itertuples():
        fact = Fact(row.prompt, row.answer, id=row.fact)
        assert row.prob_after == pytest.approx(
            ffnmem.ablate(made("planted"), fact, found.neurons)["prob_after"][0], abs=1e-4
        )


def test_nothing_judges_a_split_that_chose_in_it_and_everything_judges_once(made):
    pool = Pool(made("planted"), planted.FACTS, seed=3)
    evidence = gather(pool, encode(pool.model, FACTS[0]))

    def contents(part):
        controls = {p.fact.id for prompts in part.controls.values() for p in prompts}
        return {*(prompt.wording for prompt in part.wordings), *part.peers, *controls}

    for choosing, judging in evidence.folds:
        assert contents(choosing).isdisjoint(contents(judging))
        assert all(p.fact.answer == FACTS[0].answer for p in judging.controls["same_answer"])
    assert set().union(*(contents(own) for _, own in evidence.folds)) == contents(choosing) | contents(
        judging
    )


def test_a_missing_control_is_never_passed(made):
    controls = [fact for fact in planted.FACTS if fact.subject != FACTS[0].subject]
    found = ffnmem.verify(made("planted"), FACTS[0], controls=controls, k=8, samples=19)
    assert found.labels.loc[0, ["label", "missing"]].tolist() == ["undecided", "same_subject"]
    assert found.summary.query("test == 'same_subject'")["n"].tolist() == [0]
    assert "missing" in [text.get_text().strip() for text in ffnmem.plot.verdict(found.summary).texts]


def test_too_few_controls_leave_the_verdict_undecided(made):
    found = ffnmem.verify(made("planted"), FACTS[0], controls=planted.FACTS[:3], k=8, samples=19)
    assert found.labels["label"][0] == "undecided"
    assert "unrelated" in found.labels["missing"][0]


def test_a_wording_never_judges_its_own_tokens(made):
    twice = replace(FACTS[0], paraphrases=[FACTS[0].prompt + " [Y] , the"])
    found = ffnmem.verify(made("planted"), twice, controls=planted.FACTS, k=4, samples=19)
    assert "paraphrase" not in set(found.effects["test"])


def test_a_fact_without_a_subject_is_not_its_own_control(made):
    fact, pool = Fact("Farmer Ada loves", FACTS[0].answer), Pool(made("planted"), planted.FACTS, seed=0)
    controls = pool.controls(fact)
    about_ada = {kind for kind, prompts in controls.items() for p in prompts if "Ada" in p.text}
    assert about_ada == {"same_subject"}


@pytest.mark.parametrize("architecture", ["qwen3", "bert"])
@pytest.mark.parametrize("method", ["specific", "knowledge_neurons"])
def test_a_lone_fact_like_nothing_bundled_gets_stand_ins(tiny, architecture, method):
    found = ffnmem.verify(tiny(architecture), LONE, method=method, k=5, samples=19)
    assert {"new_context", "bare_answer"} <= set(found.effects["test"])
    assert found.peers.empty  # and no country or landmark is put in Marie Curie's place
    assert found.labels["missing"][0].startswith("paraphrase, same_relation, same_answer")


def test_a_fact_without_a_relation_takes_that_of_its_wording(tiny):
    fact = Fact("法国的首都是", "巴黎", subject="法国")
    pool = Pool(tiny("bert"), ffnmem.load_facts("bundled"), seed=0)
    related = pool.related(fact)
    assert {(other.relation, other.language) for other in related["same_relation"]} == {("capital", "zh")}
    assert {other.relation for other in related["same_subject"]} == {"language", "continent", "currency"}


def test_several_facts_get_the_bundled_controls_too():
    two = [LONE, Fact("Newton discovered", "gravity", subject="Newton")]
    assert control_facts(two, None) == [*two, *ffnmem.load_facts("bundled", language="en")]


@pytest.mark.parametrize("languages", [("fr", "de", "en"), (None, None, None)])
def test_a_translation_is_no_control(tiny, languages):
    prompts = {
        "France": "La capitale de la [X] est",
        "Frankreich": "Die Hauptstadt von [X] ist",
        "French Republic": "The capital of the [X] is",
    }
    facts = [
        Fact(prompt, "Paris", subject=subject, relation="P36", language=language)
        for (subject, prompt), language in zip(prompts.items(), languages, strict=True)
    ]
    pool = Pool(tiny("gpt2"), facts, seed=0)
    assert [other for fact in facts for related in pool.related(fact).values() for other in related] == []


def test_a_model_proposes_subjects_of_the_same_kind(real):
    model, fact = real("google-bert/bert-base-chinese"), Fact("浙江的省会是", "杭州", subject="浙江")
    found = peers(Pool(model, control_facts([fact], None), 0), encode(model, fact)[0])
    provinces = (
        "江苏 山东 福建 广东 安徽 江西 湖南 湖北 河南 河北 四川 辽宁 山西 陕西 云南 广西 台湾 海南 贵州 "
        "上海 北京"
    )
    assert len(found) >= 3
    assert sum(peer.subject in provinces for peer in found) >= 0.7 * len(found)


def test_opposite_effects_do_not_cancel():
    effects = pd.DataFrame(
        {"fact": "a", "logprob_before": np.log([0.4, 0.4]), "logprob_after": np.log([0.1, 0.7])}
    )
    row = pooled(effects.assign(changed=0.0, rank_before=1, rank_after=1), ["fact"]).iloc[0]
    assert [row["change"], row["abs_change"], row["harm"]] == pytest.approx([0, 0.75, 0.375])


def test_chunks_change_nothing(made, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks.Pace, "record", lambda *_: None)
    for verb in (ffnmem.locate, ffnmem.verify):
        monkeypatch.setattr(verb, "splitting", replace(verb.splitting, fewest=2))
    model, facts, run = made("planted"), planted.FACTS[:6], ffnmem.Run(tmp_path)
    for method in ("specific", "knowledge_neurons"):
        chunked = run.table(method, ffnmem.locate, model, facts, method=method, k=3)
        pd.testing.assert_frame_equal(chunked, ffnmem.locate(model, facts, method=method, k=3), atol=1e-3)
    chunked, direct = (
        run.table("v", ffnmem.verify, model, facts[:3], k=3, controls=facts),
        ffnmem.verify(model, facts[:3], k=3, controls=facts),
    )
    pd.testing.assert_frame_equal(chunked.summary, direct.summary, atol=1e-3)
    pd.testing.assert_frame_equal(chunked.answers, direct.answers, atol=1e-3)
    assert len(list(tmp_path.glob("chunks/*/*.zip"))) > 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "best"}, "specific, knowledge_neurons"),
        ({"k": 0}, "k must"),
        ({"share": 1}, "no option 'share'"),
        ({"spare": "name"}, "transplant"),
    ],
)
def test_bad_options(tiny, options, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.locate(tiny("gpt2"), LONE, **options)


def test_calls_that_share_their_controls_measure_them_once_and_give_the_same(made):
    model, options = made("planted"), {"controls": planted.FACTS, "samples": 19, "baselines": False}
    alone = ffnmem.verify(model, FACTS[1], **options)
    with sharing_controls():
        ffnmem.verify(model, FACTS[0], **options)
        pool = pool_of(model, [], planted.FACTS, 0)
        assert pool._outcomes
        shared = ffnmem.verify(model, FACTS[1], **options)
    assert not pool_of(model, [], planted.FACTS, 0)._outcomes
    pd.testing.assert_frame_equal(shared.answers, alone.answers, atol=1e-3)


def test_random_sets_stop_once_the_answer_is_clear(made):
    def drawn(method):
        found = ffnmem.verify(
            made("planted"), FACTS[0], method=method, controls=planted.FACTS, k=4, baselines=False
        )
        return found.effects.query("choice == 'random'")["sample"].nunique()

    assert drawn("specific") == 19
    assert drawn("random") == 39


def test_an_answer_that_loses_only_to_one_that_may_be_right_too_is_unclear_and_not_unknown(verdict):
    found = verdict("planted")

    def known(may_be_right):
        beaten = found.known.assign(likely=False, known=False, beaten_by="Japan", may_be_right=may_be_right)
        return set(replace(found, known=beaten).answers.query("question == 'known'")["answer"])

    assert (known(True), known(False)) == ({"unclear"}, {"no"})
