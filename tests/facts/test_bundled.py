from collections import Counter

import pytest

from ffnmem import load_facts
from ffnmem.facts.wording import fill, is_chinese

ENGLISH, CHINESE = (load_facts("bundled", language=language) for language in ("en", "zh"))
BY_LANGUAGE = pytest.mark.parametrize("facts", [ENGLISH, CHINESE], ids=["en", "zh"])


def test_holds_the_capital_of_france():
    facts = {fact.id: (fact.prompt, fact.answer, fact.subject) for fact in load_facts("bundled")}
    assert facts["capital/France/zh"] == ("法国的首都是", "巴黎", "法国")
    assert facts["capital/France/en"] == ("The capital of France is", "Paris", "France")


def test_languages_are_aligned_name_for_name():
    assert [fact.id.removesuffix("/en") for fact in ENGLISH] == [
        fact.id.removesuffix("/zh") for fact in CHINESE
    ]
    pairs = {
        (getattr(english, field), getattr(chinese, field))
        for english, chinese in zip(ENGLISH, CHINESE, strict=True)
        for field in ("subject", "answer")
    }
    assert len(pairs) == len(dict(pairs)) == len({chinese for _, chinese in pairs})
    assert all(is_chinese(chinese) and english.isascii() for english, chinese in pairs)


@BY_LANGUAGE
def test_nine_wordings_of_which_seven_end_in_the_answer(facts):
    for fact in facts:
        assert ["[Y]" in prompt for prompt in fact.prompts] == [False] * 4 + [True] * 2 + [False] * 3
        assert all(prompt.count(fact.subject) == 1 for prompt in fact.prompts)
        assert not any(fact.answer in prompt.replace(fact.subject, "") for prompt in fact.prompts)
        sentences = [fill(prompt, fact.answer, fact.subject) for prompt in fact.prompts]
        assert [sentence.answer_first for sentence in sentences] == [False] * 5 + [True] + [False] * 3
    assert len({prompt for fact in facts for prompt in fact.prompts}) == 9 * len(facts)


@BY_LANGUAGE
@pytest.mark.parametrize("field", ["relation", "subject", "answer"])
def test_most_facts_have_another_that_shares(facts, field):
    counts = Counter(getattr(fact, field) for fact in facts)
    assert len(facts) >= 250
    assert len(counts) >= 6
    assert sum(count for count in counts.values() if count > 1) > 0.75 * len(facts)


@pytest.mark.parametrize("code", ["zh-hans", "zh-CN", "ZH_cn"])
def test_other_codes_for_chinese(code):
    assert load_facts("bundled", language=code) == CHINESE


def test_unknown_language():
    with pytest.raises(ValueError, match="Unknown language 'fr'"):
        load_facts("bundled", language="fr")
