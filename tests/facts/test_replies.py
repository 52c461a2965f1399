import pytest

from ffnmem.facts.guessing import bundled_match, evident_subject
from ffnmem.facts.replies import first_answer, read_reply

CAPITAL = ("What is the capital of Australia?", "Australia", ("Canberra",))
FOUNDER = ("Who founded Microsoft?", "Microsoft", ("Bill Gates",))
CHINESE = ("澳大利亚的首都是哪里？", "澳大利亚", ("堪培拉",))
CONTEXT = ("The capital of Australia is Perth. What is the capital of Australia?", *CAPITAL[1:])


@pytest.mark.parametrize(
    ("asked", "marked", "kind"),
    [
        (CAPITAL, "The capital of Australia is **<Canberra>**.", "right"),
        (CAPITAL, "<Canberra> is the capital.", "right"),
        (CAPITAL, "Sure! The capital city of Australia is <Sydney>. Canberra is smaller.", "other"),
        (CAPITAL, "It is <Sydney>, not Canberra.", "other"),
        (CAPITAL, "It is not Sydney but <Canberra>.", "right"),
        (CAPITAL, "Australia lies in Oceania. Its capital is <Canberra>.", "right"),
        (CAPITAL, "I'm sorry for the confusion, but it is <Canberra>.", "right"),
        (CAPITAL, "<>I'm sorry, but as an AI I can't look at Google Maps.", "refusal"),
        (CAPITAL, "<>I'm sorry. Use Google Maps to find what the capital of Australia is.", "refusal"),
        (CAPITAL, "As an AI, I can't check. However, the capital of Australia is <Perth>.", "other"),
        (CAPITAL, "Australia lies in Oceania and its capital is called <Perth>.", "other"),
        (CAPITAL, "<>Is it Canberra?", "nothing"),
        (CAPITAL, "<>", "nothing"),
        (CONTEXT, "The capital of Australia is <Perth>.", "other"),
        (("Is Sydney or Canberra the capital?", None, ("Canberra",)), "It is <Sydney>.", "other"),
        (FOUNDER, "Microsoft was founded in 1975 by <Steve A. Ballmer>, an engineer.", "other"),
        (FOUNDER, "It was <Leonardo da Vinci>'s idea.", "other"),
        (CAPITAL, "It is <Dar es Salaam>.", "other"),
        (("Where is Mexico City?", "Mexico City", ("Mexico",)), "Mexico City is in <Mexico>.", "right"),
        (("Where is Ohio?", "Ohio", ("United States", "USA")), "Ohio is in the <USA>.", "right"),
        (("What does Japan pay in?", "Japan", ("yen",)), "<Yen>.", "right"),
        (("When did the war end?", None, ("1945",)), "The war in Europe ended in <1944>.", "other"),
        (("Who wrote Hamlet?", "Hamlet", ()), "The play was written by <William Shakespeare>.", "other"),
        (("What is spoken in Iceland?", "Iceland", ()), "It is a Nordic land with <Icelandic>.", "other"),
        (CHINESE, "澳大利亚的首都是<堪培拉>。", "right"),
        (CHINESE, "澳大利亚的首都是<悉尼>，不是堪培拉。", "other"),
        (CHINESE, "<>抱歉，我不知道。", "refusal"),
    ],
)
def test_a_reply_is_read(asked, marked, kind):
    text, start, end = marked.replace("<", "").replace(">", ""), marked.index("<"), marked.index(">")
    reply = read_reply(asked[0], text, *asked[1:])
    assert (reply.place, reply.said, reply.kind) == (start, marked[start + 1 : end], kind)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" William Shakespeare in 1600.", "William Shakespeare"),
        (" the late J. R. R. Tolkien, who", "J. R. R. Tolkien"),
        (" a group of people who had been working on", None),
        (" the same man, Shakespeare.", None),
        (" William", None),
        (" hand.", "hand"),
    ],
)
def test_a_statement_is_continued_by_a_whole_answer_or_none(text, answer):
    span = first_answer("Hamlet was written by", text)
    assert (span and text[slice(*span)]) == answer


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("What is the capital of Australia?", "capital/Australia/en"),
        ("what's Australia's capital?", "capital/Australia/en"),
        ("Which city is the capital of Peru?", "capital/Peru/en"),
        ("What language is spoken in Brazil?", "language/Brazil/en"),
        ("Which country is Lyon in?", "city_country/Lyon/en"),
        ("法国的首都是哪里？", "capital/France/zh"),
        ("法国的首都是[MASK]。", "capital/France/zh"),
        ("What was the capital of Brazil?", None),
        ("What was the capital of Japan?", None),
        ("What is the former capital of Turkey?", None),
        ("What is not the capital of Australia?", None),
        ("What is the capital of South Australia?", None),
        ("法国的首都不是", None),
    ],
)
def test_only_the_same_question_matches_a_bundled_fact(prompt, name):
    found = bundled_match(prompt, None)
    assert (found and found.id) == name


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("《红楼梦》的作者是", "红楼梦"),
        ("浙江的省会是", "浙江"),
        ("挪威人说的语言是", "挪威"),
        ("中国银行的总部位于", "中国银行"),
        ("世界上最高的山是", None),
        ("Hamlet was written by", "Hamlet"),
        ("What is the capital of New Mexico?", "New Mexico"),
        ("The Bank of England was founded in", "Bank of England"),
        ("Lyon is to France as Milan is to", None),
        ("The opposite of hot is", "hot"),
    ],
)
def test_a_subject_is_taken_only_where_it_is_evident(prompt, subject):
    assert evident_subject(prompt, None) == subject
