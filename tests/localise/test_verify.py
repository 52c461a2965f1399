from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.localise.controls import CHOOSING, JUDGING, Pool
from ffnmem.localise.verdict import pooled
from ffnmem.model.prompts import encode
from ffnmem.runs import chunks
from tests import planted

FACTS = planted.FACTS[:9:4]
LONE = Fact("Marie Curie discovered", "radium", subject="Marie Curie")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return cache(lambda kind: ffnmem.load_model(planted.save(tmp_path_factory.mktemp(kind), kind)))


@pytest.fixture(scope="module")
def verdict(made):
    return cache(lambda kind: ffnmem.verify(made(kind), FACTS, controls=planted.FACTS, k=8, samples=19))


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
    ("kind", "label"), [("planted", "fact-specific"), ("subjects", "subject"), ("twin", "not localised")]
)
def test_the_verdict_is_the_known_truth(verdict, kind, label):
    assert list(verdict(kind).labels["label"]) == [label] * len(FACTS)


def test_a_false_fact_is_unknown(made):
    false = replace(FACTS[0], answer=FACTS[1].answer, id="false")
    assert false.answer != FACTS[0].answer
    found = ffnmem.verify(made("planted"), false, controls=planted.FACTS, k=4, samples=19)
    assert found.sentences[0].startswith("Verdict: unknown to the model")


def test_planted_neurons_carry_the_answer_to_other_subjects_at_the_subject_alone(verdict):
    rows = verdict("planted").summary.query("choice == 'located'").set_index("test")
    assert rows["loss"]["patch_subject"] < -1 < -0.1 < rows["loss"]["patch_answer"]
    assert rows["abs_change"]["patch_other_facts"] < 0.1


def test_effects_are_those_of_ablate_on_wordings_that_did_not_choose(made, verdict):
    effects = verdict("planted").effects.query("choice == 'located' and test == 'paraphrase'")
    expected = ffnmem.ablate(made("planted"), FACTS, verdict("planted").neurons)[1::2]
    assert list(effects["prompt"]) == list(expected["prompt"])
    assert list(effects["prob_after"]) == pytest.approx(list(expected["prob_after"]), abs=1e-4)


def test_the_halves_share_no_control(made):
    pool = Pool(made("planted"), planted.FACTS, seed=3)
    for fact in FACTS:
        wordings = encode(pool.model, fact)
        choosing, judging = (pool.controls(fact, wordings, half) for half in (CHOOSING, JUDGING))
        ids = [p.fact.id for half in (choosing, judging) for prompts in half.values() for p in prompts]
        assert len(ids) == len(set(ids) - {fact.id}) > 20
        assert all(p.fact.answer == fact.answer for p in judging["same_answer"])
        assert all(p.fact.subject == fact.subject for p in judging["same_subject"])


def test_a_missing_control_is_never_passed(made):
    controls = [fact for fact in planted.FACTS if fact.subject != FACTS[0].subject]
    found = ffnmem.verify(made("planted"), FACTS[0], controls=controls, k=8, samples=19)
    assert found.labels.loc[0, ["label", "missing"]].tolist() == ["subject", "same_subject"]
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
    controls = pool.controls(fact, encode(pool.model, fact))
    about_ada = {kind for kind, prompts in controls.items() for p in prompts if "Ada" in p.text}
    assert about_ada == {"same_subject"}


@pytest.mark.parametrize("architecture", ["qwen3", "bert"])
@pytest.mark.parametrize("method", ["specific", "knowledge_neurons"])
def test_a_lone_fact_like_nothing_bundled_gets_stand_ins(tiny, architecture, method):
    found = ffnmem.verify(tiny(architecture), LONE, method=method, k=5, samples=19)
    assert {"new_context", "other_subject", "bare_answer", "patch_subject"} <= set(found.effects["test"])
    assert found.labels["missing"][0].startswith("paraphrase, same_relation, same_answer")


def test_a_fact_without_a_relation_takes_that_of_its_wording(tiny):
    fact = Fact("法国的首都是", "巴黎", subject="法国")
    pool = Pool(tiny("bert"), ffnmem.load_facts("bundled"), seed=0)
    controls = pool.controls(fact, encode(pool.model, fact))
    assert {(p.fact.relation, p.fact.language) for p in controls["same_relation"]} == {("capital", "zh")}
    assert "capital" not in {p.fact.relation for p in controls["same_subject"]}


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
        run.table("v", ffnmem.verify, model, facts[:3], k=3),
        ffnmem.verify(model, facts[:3], k=3),
    )
    pd.testing.assert_frame_equal(chunked.summary, direct.summary, atol=1e-3)
    assert len(list(tmp_path.glob("chunks/*/*.zip"))) > 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "best"}, "specific, knowledge_neurons"),
        ({"k": 0}, "k must"),
        ({"share": 1}, "no option 'share'"),
    ],
)
def test_bad_options(tiny, options, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.locate(tiny("gpt2"), LONE, **options)
