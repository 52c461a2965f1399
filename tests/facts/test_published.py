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
    assert rewrite.fact.aliases == ("Annie",)
    hop = {"portability": {"New Question": "Whose son built Zed?", "New Answer": "Cy"}}
    assert answers(load_rewrites([ZSRE | hop])[0].portability) == [("Cy",)]


def answers(facts):
    return [(fact.answer, *fact.aliases) for fact in facts]


KNOWEDIT = {
    "subject": "Zed",
    "prompt": "Zed lies in",
    "target_new": "Ix",
    "rephrase_prompt": "Zed is in",
    "locality": {
        "Relation_Specificity": [
            {"prompt": "Zed's mayor is", "ground_truth": [["Ann", "Annie"], ["Bob"]]},
            {"prompt": "Zed's motto is", "ground_truth": ""},
        ]
    },
    "portability": {"Logical_Generalization": [{"prompt": "Ix contains", "ground_truth": "Zed"}]},
}


@pytest.mark.parametrize("old", ["Oz", ["Oz"], [["Oz"]]])
def test_knowedit(tmp_path, caplog, old):
    path = write(tmp_path / "edits.json", KNOWEDIT | {"ground_truth": old})
    [rewrite] = load_rewrites(path)
    assert (rewrite.fact.prompts, rewrite.fact.answer) == (("Zed lies in", "Zed is in"), "Oz")
    assert (rewrite.new_answer, answers(rewrite.neighbors)) == ("Ix", [("Ann", "Annie", "Bob")])
    assert [(fact.relation, fact.answer) for fact in rewrite.portability] == [
        ("Logical_Generalization", "Zed")
    ]
    assert "locality tests without a prompt or an answer: 1" in caplog.text
    assert load_facts(path) == [rewrite.fact]
    assert load_rewrites(pd.read_json(path)) == [rewrite]


@pytest.mark.parametrize(
    "record",
    [
        KNOWEDIT,
        KNOWEDIT | {"ground_truth": None},
        KNOWEDIT | {"ground_truth": "<|endoftext|>"},
        {"concept": "Zed", "text": "Zed lies in", "labels": "Ix"},
    ],
)
def test_knowedit_without_an_old_answer(record):
    [rewrite] = load_rewrites([record])
    assert (rewrite.insertion, rewrite.new_fact.answer, rewrite.fact.subject) == (True, "Ix", "Zed")
    with pytest.raises(ValueError, match="which are for load_rewrites: 1"):
        load_facts([record])


def test_easyedits_flat_layout(tmp_path):
    (tmp_path / "edits.csv").write_text(
        "prompt,ground_truth,target_new,locality_prompt,locality_ground_truth\nZed is in,Oz,Ix,Wye is in,Ev"
    )
    [rewrite] = load_rewrites(tmp_path / "edits.csv")
    assert answers([rewrite.fact, rewrite.new_fact, *rewrite.neighbors]) == [("Oz",), ("Ix",), ("Ev",)]


def test_cknowedit_corrects_a_mistake():
    record = {"prompt": "一加一等于", "target_old": "三", "target_new": "二", "rephrase": ["一添一得"]}
    record |= {"portability": [{"prompt": "二减一等于", "answer": "一"}], "locality": [{}]}
    [rewrite], [fact] = load_rewrites([record]), load_facts([record])
    assert answers([rewrite.fact, *rewrite.portability]) == [("三",), ("一",)]
    assert fact == rewrite.new_fact
    assert (fact.answer, fact.subject, fact.language, fact.paraphrases) == ("二", None, "zh", ("一添一得",))


def test_mquake_keeps_a_case_together():
    first = COUNTERFACT["requested_rewrite"] | {"question": "Where is Zed?"}
    case = {
        "requested_rewrite": [first, first | {"subject": "Wye", "relation_id": "P6", "question": None}],
        "questions": ["Who rules Zed's land?", "Zed's land is ruled by whom?"],
        "answer": "Ann",
        "new_answer": "Bob",
        "new_answer_alias": ["Bobby"],
        "new_single_hops": [{"answer": "Narnia", "answer_alias": ["Narn"]}],
    }
    hops = {"single_hops": [{"answer": "Oz", "answer_alias": ["Ozland"]}]}
    cases = [case | {"case_id": 1}, case | hops | {"case_id": 2}]
    rewrites = load_rewrites(cases)
    assert [rewrite.case for rewrite in rewrites] == ["mquake/1"] * 2 + ["mquake/2"] * 2
    assert rewrites[0].fact.prompts == ("Zed lies in", "Where is Zed?")
    assert answers([rewrites[0].new_fact, *rewrites[0].portability]) == [("Narnia", "Narn"), ("Bob", "Bobby")]
    assert load_rewrites(cases, relations="P6", limit=1) in (rewrites[:2], rewrites[2:])
    assert answers(load_facts(cases)) == [("Oz", "Ozland")] * 2


def test_bear(tmp_path):
    templates = {"templates": ["[X] lies in [Y].", "[Y] holds [X]."]}
    (tmp_path / "metadata_relations.json").write_text(json.dumps({"P17": templates, "P6": templates}))
    row = pair("Zed", "Oz", sub_id="Q1", obj_id="Q9", sub_aliases=["Zeddy"])
    write(tmp_path / "P17.jsonl", row, row | {"sub_id": "Q2"})
    assert [fact.id for fact in load_facts(write(tmp_path / "P6.jsonl", row))] == ["P6/Q1/Q9"]
    facts = load_facts(tmp_path)
    assert answers(facts) == [("Oz",)] * 3
    assert facts[0].prompts == ("Zed lies in [Y].", "[Y] holds Zed.")


def test_ravel(tmp_path, caplog):
    prompts = {
        "Color": ['[{"thing": "%s", "color": "', "Snow: white. %s:", "{} %s is"],
        "Timezone": ["%s is at UTC"],
        "Use": ["%s is for"],
    }
    things = {
        "Snow": {"Color": "white", "Timezone": "Oz/Zed", "Use": ""},
        "Tea": {"Color": "green,black", "Use": "waking, and 1,000 other things"},
    }
    (tmp_path / "ravel_thing_attribute_to_prompts.json").write_text(json.dumps(prompts))
    (tmp_path / "ravel_thing_entity_attributes.json").write_text(json.dumps(things))
    facts = load_facts(tmp_path)
    assert [fact.id for fact in facts] == ["thing/Color/Snow", "thing/Color/Tea", "thing/Use/Tea"]
    assert answers(facts) == [("white",), ("green", "black"), ("waking, and 1,000 other things",)]
    assert facts[0].prompts == ('[{"thing": "Snow", "color": "',)
    assert (facts[1].subject, facts[1].relation, facts[1].prompts[1]) == ("Tea", "Color", "Snow: white. Tea:")
    assert "attributes without a value or a template: 2" in caplog.text
    assert load_facts(tmp_path / "ravel_thing_entity_attributes.json") == facts
