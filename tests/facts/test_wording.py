import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffnmem import Fact
from ffnmem.facts.wording import fill

WORDS = st.text("abcXé法国的苹😀", min_size=1, max_size=6)
SPACES = st.sampled_from(["", " ", "  ", "\u3000"])


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ("法国的首都是", "巴黎", "法国的首都是巴黎"),
        ("法国的首都是 ", "巴黎", "法国的首都是巴黎"),
        ("France's capital is", "Paris", "France's capital is Paris"),
        ("France's capital is  ", "Paris", "France's capital is Paris"),
        ("France's capital is [MASK].", "Paris", "France's capital is Paris."),
        ("It ended in 19[Y]", "45", "It ended in 1945"),
        ("He plays basket[Y]", "ball", "He plays basketball"),
        ("苹果公司生产[Y]。", "iPhone", "苹果公司生产iPhone。"),
        ("战争结束于", "1945", "战争结束于1945"),
        ("苹果公司生产", "iPhone", "苹果公司生产 iPhone"),
        ("<mask> is the capital", "Paris", "Paris is the capital"),
        ('It is called "[Y]"', "Paris", 'It is called "Paris"'),
        ('The band "Queen"', "sings", 'The band "Queen" sings'),
        ("It is a non-[Y] town", "French", "It is a non-French town"),
    ],
)
def test_spacing(prompt, answer, text):
    assert fill(prompt, answer, None).text == text


@pytest.mark.parametrize(
    ("prompt", "answer", "ended"),
    [
        ("首都是", "巴黎", "首都是巴黎。"),
        ("It is", "Paris", "It is Paris."),
        ("It is [Y]!", "Paris", "It is Paris!"),
    ],
)
def test_a_masked_sentence_ends_once(prompt, answer, ended):
    assert fill(prompt, answer, None).ended == ended


@pytest.mark.parametrize(
    ("prompt", "subject", "starts"),
    [
        ("Iran, says the Iranian, lies in", "Iran", [0]),
        ("Peru is large. Peru lies in", "Peru", [0, 15]),
        ("Peru and [X] lie in", "Peru", [9]),
        ("{} is not Peruvian, and lies in", "Peru", [0]),
        ("法国很大。法国位于", "法国", [0, 5]),
        ("[Y] holds Y", "Y", [11]),
        ("It lies in", "Iran", []),
    ],
)
def test_every_mention_of_the_subject_is_found(prompt, subject, starts):
    assert fill(prompt, "Asia", subject).subjects == tuple((start, start + len(subject)) for start in starts)


def test_braces_stay_text_when_the_prompt_names_the_subject():
    fact = Fact('d = {}\nd["France"] = "', "Paris", subject="France")
    assert fill(fact.prompt, "Paris", "France").text == 'd = {}\nd["France"] = "Paris'
    assert fact.prompts == (fact.prompt,)
    assert fact.with_subject("Italy").prompts == ('d = {}\nd["Italy"] = "',)
    assert Fact("{} borders Spain and", "Italy", subject="France").with_subject("Spain").prompts == (
        "Spain borders Spain and",
    )


@given(WORDS, WORDS, WORDS, SPACES, st.sampled_from(["[X]", "{subject}"]), st.booleans())
def test_spans_cover_the_subject_and_the_answer(subject, middle, answer, space, mark, answer_first):
    prompt = f"[Y]{middle}{space}{mark}" if answer_first else f"{mark}{middle}{space}"
    sentence = fill(prompt, answer, subject)
    assert sentence.text[slice(*sentence.answer)] == answer
    assert sentence.text[slice(*sentence.subjects[0])] == subject
    assert sentence.answer_first == answer_first


@given(WORDS, WORDS, SPACES, st.sampled_from(["", "[Y]", "[MASK]", "<mask>"]))
def test_neither_stray_spaces_nor_the_kind_of_mark_matter(prompt, answer, space, mark):
    assert fill(prompt + space + (mark and f" {mark}"), answer, None) == fill(prompt, answer, None)


@given(
    st.sampled_from(["[x]", "［X］", "【X】", "｛｝", "{subject}"]),
    st.sampled_from(["[y]", "[mask]", "［MASK］", "【Y】", "<MASK>", "____", "＿＿"]),
)
def test_marks_may_be_typed_loosely(subject, answer):
    assert fill(f"{subject}的首都是{answer}。", "巴黎", "法国") == fill("[X]的首都是[Y]。", "巴黎", "法国")


def test_an_index_is_no_mark():
    assert fill("a[x] + a[y] in __init__ is", "two", "+").text == "a[x] + a[y] in __init__ is two"
    assert fill("法国[y]是首都", "巴黎", "法国").text == "法国巴黎是首都"
