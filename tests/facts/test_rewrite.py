import pickle
from dataclasses import replace

import pytest

from ffnmem import Fact, Rewrite, load_rewrites

FACT = Fact("法国的首都是", "巴黎", subject="法国")


def test_plain_neighbours_take_the_old_answer():
    other = Fact("德国的首都是", "柏林")
    rewrite = Rewrite(FACT, " 伦敦 ", neighbors=["卢浮宫位于", other])
    assert rewrite.neighbors == (Fact("卢浮宫位于", "巴黎"), other)
    assert Rewrite(FACT, "伦敦", neighbors="卢浮宫位于").neighbors == rewrite.neighbors[:1]
    assert rewrite.new_fact == Fact("法国的首都是", "伦敦", subject="法国")
    assert {pickle.loads(pickle.dumps(rewrite)), replace(rewrite)} == {rewrite}


@pytest.mark.parametrize(
    ("fact", "answer", "message"),
    [
        (FACT, " ", "must be some text"),
        (FACT, "巴黎", "is the old one"),
        ("法国", "伦敦", "starts from a Fact"),
    ],
)
def test_bad_rewrites(fact, answer, message):
    with pytest.raises(ValueError, match=message):
        Rewrite(fact, answer)


def test_a_table_with_chinese_columns(tmp_path):
    path = tmp_path / "改写.csv"
    path.write_text(
        '提示,主语,答案,新答案,邻居\n法国的首都是,法国,巴黎,伦敦,"卢浮宫位于\n凯旋门位于"\n', "gbk"
    )
    assert load_rewrites(path) == [Rewrite(FACT, "伦敦", neighbors=["卢浮宫位于", "凯旋门位于"])]


def test_neighbours_with_their_own_answers_and_a_limit():
    neighbors = [{"prompt": "Up is", "answer": "high"}]
    rows = [
        {"prompt": f"{n} is", "answer": "a", "New Answer": "b", "neighbours": neighbors} for n in range(5)
    ]
    assert [rewrite.neighbors for rewrite in load_rewrites(rows, limit=2)] == [(Fact("Up is", "high"),)] * 2


def test_a_fact_has_one_new_answer():
    rows = [{"prompt": "Sky is", "answer": "blue", "new_answer": colour} for colour in ("red", "green")]
    with pytest.raises(ValueError, match=r"row 1: .* given differently at The table, row 0"):
        load_rewrites(rows)
    with pytest.raises(ValueError, match="Add a new_answer column"):
        load_rewrites("bundled")


def test_no_alias_counts_for_both_answers():
    fact = Fact("It is in", "UK", aliases=["Britain", "England"])
    rewrite = Rewrite(fact, "England", new_aliases=["Albion", "UK"], neighbors="So is")
    assert (rewrite.fact.aliases, rewrite.new_fact.aliases) == (("Britain",), ("Albion",))
    assert rewrite.neighbors == (Fact("So is", "UK", aliases=["Britain"]),)
    assert replace(rewrite) == rewrite


def test_a_table_without_old_answers_gives_insertions():
    [rewrite] = load_rewrites([{"prompt": "Zed is in", "new_answer": ["Oz", "Ozland"]}])
    assert rewrite.insertion
    assert rewrite.new_fact == rewrite.fact == Fact("Zed is in", "Oz", aliases=["Ozland"])
    with pytest.raises(ValueError, match="has no answer to take"):
        replace(rewrite, neighbors=["Wye is in"])
    with pytest.raises(ValueError, match="must be the fact's"):
        replace(rewrite, new_answer="Ix")
