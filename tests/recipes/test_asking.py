import pytest

import ffnmem
from ffnmem.facts.guessing import evident_subject
from ffnmem.facts.phrases import changes_script
from ffnmem.facts.replies import first_answer, read_reply
from ffnmem.recipes import asking
from ffnmem.recipes.asking import fact_for


@pytest.mark.parametrize(
    ("prompt", "text", "answer"),
    [
        ("The capital of Texas is", " home to a large zoo.", None),
        ("The capital of Texas is", " beautiful.", None),
        ("The tower is", " home to a large zoo.", None),
        ("The tower is made of", " steel and glass.", "steel"),
        ("The number of legs on a spider is", " eight legs.", "eight"),
        ("The shop is owned by", " eBay since May.", "eBay"),
    ],
)
def test_a_word_answers_only_if_it_completes_the_statement(prompt, text, answer):
    span = first_answer(prompt, text)
    assert (span and text[slice(*span)]) == answer


@pytest.mark.parametrize(
    ("question", "reply", "said"),
    [
        ("Who wrote Hamlet?", " I think it was a man.", ""),
        ("Who wrote Hamlet?", " I think it was Marlowe.", "Marlowe"),
        ("What do pandas eat?", " I think it is bamboo.", "bamboo"),
        ("Who fought windmills?", " Don Quixote.", "Don Quixote"),
    ],
)
def test_a_reply_answers_only_in_the_form_that_was_asked_for(question, reply, said):
    assert read_reply(question, reply, None).said == said


def test_a_name_after_a_change_of_topic_is_no_answer(tiny, monkeypatch):
    monkeypatch.setattr(asking, "written", lambda *_: [" home to the Dallas Cowboys, who"])
    with pytest.raises(ValueError, match=r"does not follow .* with an answer"):
        fact_for(tiny("gpt2"), "The capital of Texas is", None, None)


def test_an_improbable_answer_is_not_taken_for_the_models_own(tiny, monkeypatch):
    monkeypatch.setattr(asking, "written", lambda *_: [" Austin, which"])
    with pytest.raises(ValueError, match=r"'Austin', has probability .* --answer"):
        fact_for(tiny("gpt2"), "The capital of Texas is", None, None)


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("The iPhone is made by", "iPhone"),
        ("eBay was founded by", "eBay"),
        ("The CEO of Apple is", "Apple"),
        ("the capital of texas is", "texas"),
        ("What is the chemical symbol for gold?", "gold"),
        ("The Statue of Liberty is in", "Statue of Liberty"),
        ("The author of The Lord of the Rings is", "Lord of the Rings"),
        ("The sum of two and two is", None),
    ],
)
def test_a_subject_is_found_whatever_its_case(prompt, subject):
    assert evident_subject(prompt, None) == subject


def test_bundled_wordings_that_the_model_cannot_use_are_not_taken(tiny, caplog):
    asked = fact_for(tiny("gpt2"), "The capital of France is", None, None)
    assert len(ffnmem.score(tiny("gpt2"), asked.fact)) == len(asked.fact.prompts) == 8
    assert "7 more wordings" in asked.notes[0]
    assert not caplog.text


def test_a_traditional_spelling_is_told_from_a_simplified_one():
    assert changes_script("重慶重庆", like="四川成都")
    assert not changes_script("云南昆明", like="四川成都")
    assert not changes_script("雲南昆明", like="廣東廣州")
