from dataclasses import replace

import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.localise import knowing
from ffnmem.localise.controls import Pool
from ffnmem.localise.peers import peers
from ffnmem.model.prompts import first_prompt


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bert"])
def test_a_random_model_knows_no_bundled_fact(tiny, architecture):
    facts = [replace(fact, paraphrases=()) for fact in ffnmem.load_facts("bundled")]
    assert not ffnmem.knows(tiny(architecture), facts)["known"].any()


def test_the_gain_is_over_other_subjects_and_a_habit_is_no_knowledge(real):
    model = real("google-bert/bert-base-chinese")
    capitals = ffnmem.load_facts("bundled", language="zh", relations=["capital"])[:5]
    fact, *others = (replace(own, paraphrases=()) for own in capitals)
    logprobs = ffnmem.score(model, [fact, *(fact.with_subject(other.subject) for other in others)])["logprob"]
    row = ffnmem.knows(model, fact, controls=others).iloc[0]
    assert row["known"]
    assert row["gain"] == pytest.approx(logprobs[0] - logprobs[1:].mean(), abs=1e-3)
    habits = [
        Fact("[X]是一个国[Y]。", answer, subject=own.subject)
        for own, answer in zip(capitals, "家王都旗歌", strict=True)
    ]
    assert ffnmem.knows(model, habits).iloc[0][["correct", "known"]].tolist() == [True, False]


def test_a_real_model_knows_more_than_its_top_answers(real):
    facts = ffnmem.load_facts("bundled", language="zh", relations=["capital"])[:16]
    wrong = Fact("法国的首都是", "东京", subject="法国", relation="capital", language="zh")
    table = ffnmem.knows(real("google-bert/bert-base-chinese"), [*facts, wrong])
    assert (table.known & ~table.correct).any()
    assert not table.known.iloc[-1]


def test_facts_without_a_relation_share_one_by_their_wording(real):
    model = real("google-bert/bert-base-chinese")
    facts = ffnmem.load_facts("bundled", language="zh", relations=["capital"])[:16]
    typed = [Fact(fact.prompts[0], fact.answer, subject=fact.subject) for fact in facts]
    labelled = ffnmem.knows(model, [replace(fact, relation="capital") for fact in typed])
    assert list(ffnmem.knows(model, typed).known) == list(labelled.known) != list(labelled.correct)


def test_an_answer_anywhere_in_the_prompt_is_copyable(tiny):
    facts = [
        Fact("[X] lies in", "Mexico", subject="Mexico City"),
        Fact("[X] lies in", "Peru", subject="Lima"),
        Fact("Lima lies in peru. [X] lies in", "Peru", subject="Cusco"),
        Fact("Peruvian [X] lies in", "Peru", subject="Cusco"),
        Fact("巴黎很美。[X]的首都是", "巴黎", subject="法国"),
    ]
    assert list(ffnmem.knows(tiny("gpt2"), facts).copyable) == [True, False, True, False, True]


def test_the_prompts_run_for_a_fact_do_not_grow_with_its_relations_answers(tiny, monkeypatch):
    """The floor on probability is lifted, so that every answer has to meet its rivals."""
    monkeypatch.setattr(knowing, "_LEAST_PROB", 1e-30)
    monkeypatch.setattr(knowing, "_TIMES_CHANCE", 0)
    counts, run = [], knowing.run
    monkeypatch.setattr(knowing, "run", lambda m, own, **more: counts.append(len(own)) or run(m, own, **more))
    books = [Fact("Book [X] is by", f"{n * 7919 % 9000 + 1000}", subject=f"no {n}") for n in range(40)]
    ffnmem.knows(tiny("gpt2"), books, controls=books)
    # The fact's own prompt, eight other subjects and at most four rivals
    assert 9 * len(books) < sum(counts) <= 13 * len(books)


def test_without_related_facts_an_answer_must_beat_the_models_other_answers(real):
    facts = [Fact("[X] is a car maker from", answer, subject="Toyota") for answer in ("Japan", "China")]
    table = ffnmem.knows(real("distilbert/distilgpt2"), facts, controls=Fact("Water is", "wet"))
    assert table["prediction"].tolist() == ["the", "the"]
    assert table[["likely", "beaten_by"]].to_numpy().tolist() == [[True, ""], [False, "Japan"]]
    assert table["may_be_right"].tolist() == [False, True]


def test_a_subject_that_the_controls_have_only_as_an_answer_is_like_the_other_answers(tiny):
    capitals = {"Portugal": "Lisbon", "Spain": "Madrid", "Peru": "Lima"}
    controls = [Fact("The capital of [X] is", city, subject=land) for land, city in capitals.items()]
    pool = Pool(tiny("gpt2"), controls, seed=0)
    assert set(pool.like_subjects(Fact("[X] lies in", "Portugal", subject="Lisbon"))) == {"Madrid", "Lima"}
    assert set(pool.like_subjects(Fact("[X] lies in", "Europe", subject="Spain"))) == {"Portugal", "Peru"}


def test_a_masked_model_proposes_subjects_of_the_same_kind_from_a_parallel_sentence(real, monkeypatch):
    monkeypatch.setattr("ffnmem.localise.peers._proposed", lambda *_: [])
    model, fact = real("google-bert/bert-base-chinese"), Fact("[X]位于[Y]省。", "福建", subject="厦门")
    found = peers(Pool(model, [fact], seed=0), first_prompt(model, fact))
    assert {("南京", "江苏"), ("青岛", "山东")} <= {(peer.subject, peer.answer) for peer in found}
