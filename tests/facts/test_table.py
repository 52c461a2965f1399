import csv
import datetime
import io
import json
import logging
from itertools import repeat

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ffnmem import Fact, load_facts
from ffnmem.facts import files

PAIRS = [
    ("法国的首都是", "巴黎"),
    ("Bond, J., is", "007"),
    ("Namibia is", "NA"),
    ("Null is", "None"),
    ("In", "1984"),
]
FACTS = [Fact(*pair) for pair in PAIRS]
TABLE = pd.DataFrame(PAIRS, columns=["prompt", "answer"])
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
QUICK = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def load(tmp_path):
    def load(content, name="facts.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_facts(tmp_path / name, **options)

    return load


def workbook(*sheets):
    """Sheets of rows, in which a cell is a value or (value, number format)."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, *shown = cell if isinstance(cell, tuple) else [cell]
                written = sheet.cell(row, column, value)
                written.number_format = shown[0] if shown else written.number_format
    book.save(saved)
    return saved.getvalue()


SAVED = {
    "gbk.csv": CLEAN.encode("gbk"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "unicode.txt": TABLE.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "semicolons.CSV": "sep=;\n" + TABLE.to_csv(sep=";"),
    "title.csv": 'My "facts, 2nd try\n,\n' + CLEAN.replace("\n", ",,\n,,\n\n"),
    "header.csv": CLEAN.replace("prompt,answer", " PROMPT , Answer\xa0"),
    "chinese.csv": CLEAN.replace("prompt,answer", "提示词,答案"),
    "joined.csv": CLEAN + "\ufeff" + CLEAN,
    "book.xlsx": workbook([["Notes"]], [["Title"], [], ["Prompt", "Answer"], *map(list, PAIRS)]),
    "records.json": TABLE.to_json(orient="records"),
    "columns.json": TABLE.to_json(),
    "wrapped.json": json.dumps({"version": 1, "facts": TABLE.to_dict("records")}),
    "lines.json": TABLE.to_json(orient="records", lines=True),
    "numbers.jsonl": TABLE.to_json(orient="records", lines=True).replace('"1984"', "1984"),
    "array.jsonl": TABLE.to_json(orient="records", indent=1),
    "table.parquet": TABLE.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(load, name):
    assert load(SAVED[name], name) == FACTS


def test_pasted_text_and_a_column_that_only_stands_in():
    row = {"question": "Where?", "prompt": " Zu\u0308rich\xa0is in", "answer": "it"}
    assert load_facts([row]) == [Fact("Zürich is in", "it")]
    assert load_facts([{"question": "Where?", "answer": "here"}]) == [Fact("Where?", "here")]


def test_western_excel(load):
    assert load("prompt;answer\nZürich is in;Perú\n".encode("cp1252")) == [Fact("Zürich is in", "Perú")]


def test_excel_numbers_read_as_shown(load):
    cells = [1984, (7, "000"), 3.14, (0.5, "0%"), (2.5, "0.00"), (1234, "#,##0"), True]
    facts = load(workbook([["prompt", "answer"], *(["It is", cell] for cell in cells)]), "facts.xlsx")
    assert [fact.answer for fact in facts] == ["1984", "007", "3.14", "50%", "2.50", "1,234", "TRUE"]


def test_tables_in_memory():
    dataset = datasets.Dataset.from_pandas(TABLE)
    for table in (TABLE, dataset, dataset.to_iterable_dataset(), dataset.class_encode_column("answer")):
        assert load_facts(table) == FACTS
    years = pd.DataFrame({"id": ["a", None], "prompt": ["In", None], "answer": [1984, None]}).set_index("id")
    assert load_facts(years) == [Fact("In", "1984", id="a")]


def test_hub_id_and_splits(monkeypatch, tmp_path):
    splits = {"train": datasets.Dataset.from_pandas(TABLE[:1]), "test": datasets.Dataset.from_pandas(TABLE)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, streaming: {"lab/facts": splits}[name])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert load_facts("lab/facts", split="test") == FACTS
    for source, message in [
        ("lab/facts", "has the splits train, test"),
        ("lab/other", "to be had from the hub"),
        ("lab/facts.csv", "There is no file"),
        ("data/facts", "There is no file"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_facts(source)


def test_rows_that_share_an_id_are_paraphrases(load):
    facts = load("id,prompt,answer,subject\n01,[X] is,red,Mars\n1,Snow is,white,\n01,[X] looks,,\n")
    mars = Fact("[X] is", "red", subject="Mars", paraphrases=["[X] looks"], id="01")
    assert facts == [mars, Fact("Snow is", "white", id="1")]


@pytest.mark.parametrize(
    "cells",
    [
        {"paraphrases": ["[Y] it is", "It's"]},
        {"paraphrases": "[Y] it is\nIt's"},
        {"paraphrases": '["[Y] it is", "It\'s"]'},
        {"改写": "['[Y] it is', \"It's\"]"},
        {"Paraphrase 1": "[Y] it is", "paraphrase_2": "It's", "paraphrase 3": ""},
    ],
)
def test_ways_to_list_paraphrases(cells):
    assert load_facts([{"prompt": "It is", "answer": "so", **cells}])[0].prompts == (
        "It is",
        "[Y] it is",
        "It's",
    )


def test_language_filters():
    table = TABLE.assign(language=["zh", "en", "EN", "en", None])
    assert [fact.answer for fact in load_facts(table, language="en")] == ["007", "NA", "None"]


def test_only_drops_are_warned_of(load, caplog):
    caplog.set_level(logging.WARNING, "ffnmem")
    assert len(load("prompt,answer\nA is,b\nA is,c\n")) == 2
    assert not caplog.records
    load("prompt,answer\nA is,b\n,\nA is,b\nA is,b\n")
    assert caplog.messages[0].endswith("facts.csv: read 1 fact. Dropped empty rows: 1; exact duplicates: 2.")


BROKEN = {
    "blank.csv": ("Title\nprompt,answer\nA is,b\nB is,\n", "row 4: The answer to 'B is' is empty"),
    "comma.csv": ("prompt,answer\nWell, it is,b\n", "row 2: it has more cells"),
    "quote.csv": ('prompt,answer\nA is,b\nB is,"c\nC is,d\n', "row 3: a quotation mark"),
    "headless.csv": ("A is,b\n", "header with prompt and answer"),
    "bare.csv": ("prompt,answer\n", "holds no facts"),
    "clash.csv": ("id,prompt,answer\n1,A is,b\n1,B is,c\n", "row 3: the answer is 'c', but an earlier row"),
    "twice.csv": ("prompt,answer,答案\nA is,b,c\n", "row 2: the columns .* all mean answer"),
    "subject.csv": ("prompt,answer\n[X] is,b\n", "row 2: .* place for a subject"),
    "bars.csv": ("prompt,answer,paraphrases\nA is,b,B is|C is\n", "row 2: .* may or may not separate"),
    "numpy.csv": ("prompt,answer,paraphrases\nA is,b,['B is' 'C is']\n", "row 2: .* lacks commas"),
    "date.xlsx": (workbook([["prompt", "answer"], ["On", datetime.date(2020, 1, 2)]]), "row 2: .* not text"),
    "error.xlsx": (workbook([["prompt", "answer"], ["It is", "#N/A"]]), "row 2: .*#N/A"),
    "damaged.csv": (CLEAN.encode().replace(b"007", b"\xff"), "Save it as UTF-8"),
    "fake.xlsx": (CLEAN, "not a readable Excel"),
    "fake.parquet": (CLEAN, "not a readable Parquet"),
    "old.xls": (CLEAN, "Save it as"),
    "cut.jsonl": ('{"prompt": "A is", "answer": "b"}\n\n{"prompt": ', "line 3: broken JSON"),
    "list.json": ('[{"prompt": "A is", "answer": ["b", "c"]}]', "record 1: the answer is .* not text"),
    "other.json": ('[{"cue": "A is"}]', "expected the columns prompt and answer"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_messages_give_file_row_and_cause(load, name):
    content, message = BROKEN[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(content, name)


def test_size_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 10**6)
    with pytest.raises(ValueError, match="501 MB, and the limit is 500 MB"):
        load_facts(tmp_path / "huge.csv")
    with pytest.raises(ValueError, match="more than 1,000,000 rows"):
        load_facts(range(files.MAX_ROWS + 1))
    monkeypatch.setattr(files, "MAX_ROWS", 10)
    with pytest.raises(ValueError, match="more than 10 rows"):
        load_facts(repeat({"prompt": "A is", "answer": "b"}))


CELLS = st.text("ab N/A01.,;|\t\n\"'=é巴黎上，。", min_size=1, max_size=12).map(str.strip).filter(bool)


@QUICK
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4, unique=True),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_a_delimited_file(load, pairs, separator, encoding):
    saved = io.StringIO()
    csv.writer(saved, delimiter=separator).writerows([("prompt", "answer"), *pairs])
    assert load(saved.getvalue().encode(encoding)) == [Fact(*pair) for pair in pairs]


@QUICK
@given(st.sampled_from(list(SAVED)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_gives_facts_or_a_message_that_names_it(load, name, share, cut, patch):
    content = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    at = int(share * len(content))
    try:
        assert load(content[:at] + patch + content[at + cut :], name)
    except ValueError as error:
        assert name in str(error)


def test_a_cell_merged_downward_counts_in_each_row(tmp_path):
    header = [["My facts"], ["提示", "答案", "关系", "Notes"], [None, None, None, "by whom"]]
    rows = [*header, ["a", "x", "首都"], ["b"], ["c", "y"], [], ["d", "z"]]
    book = openpyxl.load_workbook(io.BytesIO(workbook(rows)))
    for cells in ("A1:C1", "A2:A3", "B2:B3", "C2:C3", "B4:B5", "C4:C7"):
        book.worksheets[1].merge_cells(cells)
    book.save(tmp_path / "merged.xlsx")
    found = [(fact.answer, fact.relation) for fact in load_facts(tmp_path / "merged.xlsx")]
    assert found == [("x", "首都"), ("x", "首都"), ("y", "首都"), ("z", None)]


@pytest.mark.parametrize(
    ("value", "form", "shown"), [(0.125, "0%", "13%"), (2.5, "0", "3"), (3.1, "0.00_ ", "3.10")]
)
def test_excel_numbers_are_rounded_as_excel_does(load, value, form, shown):
    assert load(workbook([["prompt", "answer"], ["a", (value, form)]]), "n.xlsx")[0].answer == shown


def test_what_is_left_out_or_unusable_is_named(load, tmp_path, caplog):
    load(workbook([["prompt", "answer"], ["a", "b"]], [["prompt", "anwser"], ["c", "d"]]), "two.xlsx")
    assert "no header of prompt and answer: 'Sheet2'" in caplog.text
    (tmp_path / "old.xls").touch()
    load_facts(tmp_path)
    assert "files that aren't named as tables: 1" in caplog.text
    load("prompt,answer,subject\nIn 1969, the first man on the Moon was,Armstrong,")
    assert "row 2: the subject 'Armstrong' is in none of its prompts" in caplog.text


def test_one_chinese_word_among_english_rows_survives_gbk(load):
    rows = "".join(f"The number after {n} is written as,{n + 1}\n" for n in range(60))
    assert load(f"prompt,answer\n{rows}In Chinese it is,中国".encode("gbk"))[-1].answer == "中国"


@pytest.mark.parametrize("note", ["«\xa0créé\xa0»", "————"])
def test_a_run_of_western_signs_is_no_chinese_word(load, note):
    rows = f"prompt,answer,note\nLima is in,Pérou,{note}\nThey serve coffee in,Cafés,\nZürich is in,Suisse,"
    assert [fact.answer for fact in load(rows.encode("cp1252"))] == ["Pérou", "Cafés", "Suisse"]


def test_unseen_characters_of_pasted_text_go(load):
    assert load("prompt,answer\nThe cap\xadital is,\u200eParis\u200b") == [Fact("The capital is", "Paris")]
