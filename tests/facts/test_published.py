"""Small made-up files in the layouts of the published sets."""

import json

import pandas as pd
import pytest

from ffnmem import Fact, load_facts, load_rewrites

COUNTERFACT = {
    "case_id": 7,
    "requested_rewrite": {
        "prompt": "{} lies in",
        "relation_id": "P17",
        "subject": "Zed",
        "target_true": {"str": "Oz", "id": "Q1"},
        "target_new": {"str": "Narnia", "id": "Q2"},
    },
    "paraphrase_prompts": ["Some noise.\n Zed is a town in"],
    "neighborhood_prompts": ["Wye lies in", "Ex lies in"],
}
ZSRE = {
    "subject": "Zed",
    "src": "Who built Zed?",
    "rephrase": "Zed was built by whom?",
    "answers": ["Ann", "Annie"],
    "alt": "Bob",
    "loc": "how deep is the well",
    "loc_ans": "nine feet",
}


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = path.suffix == ".jsonl"
    path.write_text("\n".join(map(json.dumps, records)) if lines else json.dumps(records, indent=1))
    return path


def pair(subject, answer, **others):
    return {"sub_label": subject, "obj_label": answer, **others}


def test_pararel(tmp_path, caplog):
    patterns = ["[X] lies in [Y] .", "[Y] contains [X]."]
    write(tmp_path / "pattern_data/graphs_json/P17.jsonl", *({"pattern": text} for text in patterns))
    rows = [pair("Zed", "Oz", uuid="u1"), pair("Zed", "Oz", uuid="u2"), pair("Zed", "Ix", uuid="u3")]
    tuples = write(tmp_path / "trex_lms_vocab/P17.jsonl", *rows)
    write(tmp_path / "trex_lms_vocab/P31.jsonl", pair("Zed", "town", uuid="u4"))
    facts = load_facts(tmp_path)
    assert [(fact.id, fact.answer, fact.relation) for fact in facts] == [
        ("u1", "Oz", "P17"),
        ("u3", "Ix", "P17"),
    ]
    assert facts[0].prompts == ("Zed lies in [Y] .", "[Y] contains Zed.")
    assert (
        "read 2 facts. Dropped exact duplicates: 1; facts of P31 (en), which has no templates: 1"
        in caplog.text
    )
    with pytest.raises(ValueError, match="pass the set's own folder"):
        load_facts(tuples)
    with pytest.raises(ValueError, match="Its languages are: en"):
        load_facts(tmp_path, language="zh")
    write(tuples, rows[0], {"sub_label": "Zed", "uuid": "u5"})
    with pytest.raises(ValueError, match=r"P17\.jsonl, line 2: the field 'obj_label' is missing"):
        load_facts(tmp_path)


def test_mpararel_is_aligned_by_wikidata_id(tmp_path):
    write(tmp_path / "patterns/en/P17.jsonl", {"pattern": "[X] lies in [Y]"})
    write(tmp_path / "patterns/zh-hans/P17.jsonl", {"pattern": "[X] 位于 [Y]"}, {"pattern": "[X]位于[Y]"})
    namesakes = [pair("Zed", "Oz", sub_uri=uri, obj_uri="Q9") for uri in ("Q1", "Q2")]
    write(tmp_path / "tuples/en/P17.jsonl", *namesakes)
    write(tmp_path / "tuples/zh-hans/P17.jsonl", pair("泽德", "奥兹", sub_uri="Q2", obj_uri="Q9"))
    assert [fact.id for fact in load_facts(tmp_path)] == ["P17/Q1/Q9/en", "P17/Q2/Q9/en", "P17/Q2/Q9/zh-hans"]
    [chinese] = load_facts(tmp_path, language="zh-hans")
    assert (chinese.prompts, chinese.language) == (("泽德位于[Y]",), "zh-hans")
    with pytest.raises(ValueError, match="Choose from: en, zh-hans"):
        load_facts(tmp_path, language="zh")


def test_lama(tmp_path):
    write(tmp_path / "relations.jsonl", {"relation": "P17", "template": "[X] lies in [Y] ."})
    evidences = [{"masked_sentence": "Zed is in [MASK]."}]
    write(tmp_path / "TREx/P17.jsonl", pair("Zed", "Oz", uuid="u1", sub_uri="Q1", evidences=evidences))
    expected = Fact("[X] lies in [Y] .", "Oz", subject="Zed", relation="P17", language="en", id="u1")
    assert load_facts(tmp_path) == [expected]


def test_known_1000_uses_the_prompt_and_not_the_template(tmp_path):
    record = {"known_id": 0, "subject": "Zed", "attribute": "Oz", "template": "{} lies", "relation_id": "P17"}
    write(tmp_path / "known.json", record | {"prompt": "Zed lies in the land of"})
    [fact] = load_facts(tmp_path)
    assert (fact.id, fact.prompts, fact.answer) == ("known/0", ("Zed lies in the land of",), "Oz")


def test_lre(tmp_path):
    relation = {
        "name": "town land",
        "prompt_templates": ["{} lies in"],
        "prompt_templates_zs": ["{} lies in", "Where is {}? In"],
        "samples": [{"subject": "Zed", "object": "Caf\\u00e9land"}] * 2,
    }
    (tmp_path / "factual").mkdir()
    (tmp_path / "factual/towns.json").write_text(json.dumps(relation, indent=1))
    (tmp_path / "factual/._towns.json").write_bytes(b"\0\5")
    [fact] = load_facts(tmp_path)
    assert (fact.prompts, fact.answer) == (("Zed lies in", "Where is Zed? In"), "Caféland")
    assert fact.relation == "town land"


def test_counterfact(tmp_path):
    path = write(tmp_path / "cases.json", COUNTERFACT)
    [rewrite] = load_rewrites(path)
    assert rewrite.fact.prompts == ("Zed lies in", "Some noise.\n Zed is a town in")
    assert (rewrite.fact.id, rewrite.fact.answer, rewrite.new_answer) == ("counterfact/7", "Oz", "Narnia")
    assert [(fact.prompt, fact.answer) for fact in rewrite.neighbors] == [
        ("Wye lies in", "Oz"),
        ("Ex lies in", "Oz"),
    ]
    assert load_facts(path) == [rewrite.fact]
    pd.DataFrame([COUNTERFACT]).to_parquet(tmp_path / "cases.parquet")
    assert load_rewrites(tmp_path / "cases.parquet") == [rewrite]
    assert load_rewrites(pd.read_parquet(tmp_path / "cases.parquet")) == [rewrite]
    with pytest.raises(ValueError, match=r"cases\.json, record 2: a field isn't laid out"):
        load_facts(write(path, COUNTERFACT, COUNTERFACT | {"requested_rewrite": "Zed"}))


def test_zsre(tmp_path, caplog):
    others = [ZSRE | {"src": "Who sold Zed?", "alt": ""}, ZSRE | {"src": "Who owns Zed?", "alt": "Ann"}]
    path = write(tmp_path / "questions.json", ZSRE, *others)
    assert [fact.answer for fact in load_facts(path)] == ["Ann"] * 3
    [rewrite] = load_rewrites(path)
    assert rewrite.fact.prompts == ("Who built Zed?", "Zed was built by whom?")
    assert (rewrite.new_answer, rewrite.neighbors) == ("Bob", (Fact("how deep is the well", "nine feet"),))
    assert "rows without a new answer: 1; rows whose new answer is the old one: 1" in caplog.text
