from dataclasses import replace

import pytest

import ffnmem
from ffnmem import Fact
from ffnmem.model.prompts import encode


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_knowing_equals_its_definition_by_brute_force(tiny, architecture):
    model = tiny(architecture)
    bundled = ffnmem.load_facts("bundled", language="en", relations=["capital"])[:12]
    verdicts = []
    for start in range(0, 12, 3):
        facts = [replace(fact, paraphrases=()) for fact in bundled[start : start + 3]]
        for fact, known in zip(facts, ffnmem.knows(model, facts).known, strict=True):
            others = [other for other in facts if other != fact]
            answers = [replace(fact, answer=other.answer, id="") for other in others]
            length = len(encode(model, fact)[0].targets)
            answers = [rival for rival in answers if len(encode(model, rival)[0].targets) == length]
            table = ffnmem.score(model, [fact, *answers, *(fact.with_subject(o.subject) for o in others)])
            assert known == (table.correct[0] or (bool(answers) and table.logprob.argmax() == 0))
            verdicts.append(known)
    assert not all(verdicts)


def test_a_real_model_knows_more_than_its_top_answers(real):
    facts = ffnmem.load_facts("bundled", language="zh", relations=["capital"])[:16]
    wrong = Fact("法国的首都是", "东京", subject="法国", relation="capital", language="zh")
    table = ffnmem.knows(real("google-bert/bert-base-chinese"), [*facts, wrong])
    assert table.known.sum() > table.correct.sum() > 0
    assert not table.known.iloc[-1]


def test_facts_without_a_relation_share_one_by_their_wording(real):
    model = real("google-bert/bert-base-chinese")
    facts = ffnmem.load_facts("bundled", language="zh", relations=["capital"])[:16]
    typed = [Fact(fact.prompts[0], fact.answer, subject=fact.subject) for fact in facts]
    labelled = ffnmem.knows(model, [replace(fact, relation="capital") for fact in typed])
    assert list(ffnmem.knows(model, typed).known) == list(labelled.known) != list(labelled.correct)


def test_an_answer_inside_its_subject_is_copyable(tiny):
    facts = [
        Fact("[X] lies in", "Mexico", subject="Mexico City"),
        Fact("[X] lies in", "Peru", subject="Lima"),
    ]
    assert list(ffnmem.knows(tiny("gpt2"), facts).copyable) == [True, False]
