from dataclasses import replace

import pytest

from ffnmem import Fact
from ffnmem.facts.fact import as_facts

FRANCE = Fact("法国的首都是", "巴黎", subject="法国", paraphrases=["[Y]是[X]的首都"])


def test_the_id_is_readable_and_follows_the_content():
    assert Fact("法国的首都是", " 巴黎 ").id == "法国的首都是 → 巴黎"
    assert replace(FRANCE, answer="伦敦").id.startswith("法国的首都是 → 伦敦")
    assert replace(FRANCE, paraphrases=()).id != FRANCE.id == replace(FRANCE).id
    assert replace(Fact("a", "b", id="mine"), answer="c").id == "mine"


def test_another_subject_takes_every_wording():
    assert FRANCE.with_subject("德国").prompts == ("德国的首都是", "[Y]是德国的首都")


@pytest.mark.parametrize(
    ("prompt", "answer", "cause"),
    [
        ("a", " ", "answer to 'a' is empty"),
        ("", "b", "prompt is empty"),
        ("a\udcff", "b", "aren't UTF-8"),
        ("a", 1984, "must be text"),
        ("[X] is", "b", "Give subject="),
        ("a [MASK][MASK]", "b", "marks the answer 2 times"),
    ],
)
def test_a_bad_fact_names_its_cause(prompt, answer, cause):
    with pytest.raises(ValueError, match=cause):
        Fact(prompt, answer)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ([], "No facts"),
        ("a prompt", "Expected Fact"),
        ([Fact("a", "b", id="1"), Fact("c", "d", id="1")], "id '1'"),
    ],
)
def test_bad_lists_of_facts(facts, cause):
    with pytest.raises(ValueError, match=cause):
        as_facts(facts)
