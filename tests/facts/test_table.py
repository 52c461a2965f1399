import bz2
import csv
import datetime
import gzip
import io
import json
import logging
import zipfile
from itertools import repeat
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ffnmem import Fact, load_facts
from ffnmem.facts import cells as limits
from ffnmem.facts import entry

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


def ods(rows):
    """An OpenDocument sheet, in which a cell is a text or (text, attributes)."""
    spaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    body = ""
    for row in rows:
        cells = (cell if isinstance(cell, tuple) else (cell, 'office:value-type="string"') for cell in row)
        xml = "".join(
            f"<table:table-cell {how}><text:p>{text}</text:p></table:table-cell>" for text, how in cells
        )
        body += f"<table:table-row>{xml}</table:table-row>"
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as parts:
        parts.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        parts.writestr("META-INF/manifest.xml", "<manifest/>")
        parts.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="S">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return saved.getvalue()


HEADER = ("prompt", "answer")
BARS = "".join(f"| {prompt} | {answer} |\n" for prompt, answer in PAIRS)
SAVED = {
    "traditional.csv": CLEAN.replace("prompt,answer", "問題,答案"),
    "reordered.csv": CLEAN.removesuffix("In,1984\n") + "answer,prompt\n1984,In\n",
    "packed.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "packed.jsonl.bz2": bz2.compress(TABLE.to_json(orient="records", lines=True).encode()),
    "notes.md": f"# Facts\n\n| **prompt** | `answer` |\n|:--|--:|\n{BARS}\nMore:\n\n|a|b|\n|-|-|\n|c|d|",
    "markdown.txt": f"| prompt | answer |\n| --- | --- |\n{BARS}",
    "markdown.csv": f"prompt | answer\n--- | ---\n{BARS}",
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "bars.csv": TABLE.to_csv(index=False, sep="|"),
    "open.ods": ods([HEADER, *PAIRS]),
    "excel97.xls": Path(__file__).with_name("excel97.xls").read_bytes(),
    "split.json": TABLE.to_json(orient="split"),
    "index.json": TABLE.to_json(orient="index"),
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
    "headless.csv": ("A is,b\n", "expected the columns prompt and answer, but found .'A is', 'b'.*--columns"),
    "bare.csv": ("prompt,answer\n", "holds no facts"),
    "clash.csv": ("id,prompt,answer\n1,A is,b\n1,B is,c\n", "row 3: the answer is 'c', but an earlier row"),
    "twice.csv": ("prompt,answer,答案\nA is,b,c\n", "row 2: the columns .* all mean answer"),
    "subject.csv": ("prompt,answer\n[X] is,b\n", "row 2: .* place for a subject"),
    "bars.csv": ("prompt,answer,paraphrases\nA is,b,B is|C is\n", "row 2: .* may or may not separate"),
    "numpy.csv": ("prompt,answer,paraphrases\nA is,b,['B is' 'C is']\n", "row 2: .* lacks commas"),
    "date.xlsx": (workbook([["prompt", "answer"], ["On", datetime.date(2020, 1, 2)]]), "row 2: .* not text"),
    "error.xlsx": (workbook([["prompt", "answer"], ["It is", "#N/A"]]), "row 2: .*#N/A"),
    "damaged.csv": (CLEAN.encode().replace(b"007", b"\xff"), "save it as UTF-8"),
    "fake.xlsx": (CLEAN, "not a readable workbook"),
    "fake.parquet": (CLEAN, "not a readable Parquet"),
    "letter.docx": (CLEAN, "Save it as"),
    "cut.csv.gz": (SAVED["packed.csv.gz"][:-12], "can't be read"),
    "formula.xlsx": (
        workbook([[*HEADER, "subject"], ["a", "b", "=A2"]]),
        "row 2: .* stored value is missing",
    ),
    "percent.ods": (
        ods([HEADER, ["a", ("50%", 'office:value-type="percentage" office:value="0.5"')]]),
        "row 2: .*0.5 in a number format",
    ),
    "merged.ods": (ods([HEADER, ["a", ("b", 'table:number-rows-spanned="2"')]]), "merged downward"),
    "bar.md": ("|prompt|answer|\n|-|-|\n|a | b|c|", "row 3: it has more cells"),
    "aliases.csv": ("prompt,answer,aliases\nA is,b,c; d\n", "row 2: .* may or may not separate"),
    "cut.jsonl": ('{"prompt": "A is", "answer": "b"}\n\n{"prompt": ', "line 3: broken JSON"),
    "list.json": ('[{"prompt": "A is", "answer": {"b": "c"}}]', "record 1: the answer is .* not text"),
    "other.json": ('[{"cue": "A is"}]', "expected the columns prompt and answer"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_messages_give_file_row_and_cause(load, name):
    content, message = BROKEN[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(content, name)


def test_size_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 10**6)
    with pytest.raises(ValueError, match="501 MB, and the limit is 500 MB"):
        load_facts(tmp_path / "huge.csv")
    with pytest.raises(ValueError, match="more than 1,000,000 rows"):
        load_facts(range(entry.MAX_ROWS + 1))
    monkeypatch.setattr(entry, "MAX_ROWS", 10)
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
    assert "left out for lack of the header, sheet Sheet2" in caplog.text
    (tmp_path / "notes.docx").touch()
    load_facts(tmp_path)
    assert "files that aren't named as tables: 1" in caplog.text
    load("prompt,answer,subject\nIn 1969, the first man on the Moon was,Armstrong,")
    assert "row 2: the subject 'Armstrong' is in none of its prompts" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "prompt", "answer"),
    [
        ("big5", "法國的首都是", "巴黎"),
        ("gbk", "一加一等于", "二"),
        ("shift_jis", "フランスの首都は", "パリ"),
        ("euc_kr", "프랑스의 수도는", "파리"),
        ("cp1251", "Столица Франции", "Париж"),
        ("cp1250", "Stolicą województwa łódzkiego jest", "Łódź"),
        ("mac_roman", "La capitale du Pérou est", "Lima"),
    ],
)
def test_other_encodings_are_read_and_named_once(load, caplog, encoding, prompt, answer):
    assert load(f"prompt,answer\n{prompt},{answer}\n".encode(encoding)) == [Fact(prompt, answer)]
    assert caplog.text.count("facts.csv: read as ") == 1


@pytest.mark.parametrize(("encoding", "word"), [("gbk", "中国"), ("cp1251", "Китай"), ("euc_kr", "중국")])
def test_one_foreign_word_among_english_rows_needs_its_encoding(load, encoding, word):
    rows = "".join(f"The number after {n} is written as,{n + 1}\n" for n in range(60))
    saved = f"prompt,answer\n{rows}There it is,{word}".encode(encoding)
    with pytest.raises(ValueError, match=r"encoding is unclear.*--encoding"):
        load(saved)
    assert load(saved, encoding=encoding)[-1].answer == word
    for wrong, message in [("utf-8", "not text in utf-8"), ("klingon", "unknown encoding")]:
        with pytest.raises(ValueError, match=message):
            load(saved, encoding=wrong)


def test_quotation_marks_in_a_tsv_that_does_not_quote(load):
    pairs = [('"Zed" was sung by', "Ann"), ("It is called", '"Zed"'), ('"Tis', "so")]
    saved = "\n".join(map("\t".join, [HEADER, *pairs]))
    assert load(saved, "facts.tsv") == [Fact(*pair) for pair in pairs]


def test_markdown_escapes(load):
    assert load("|prompt|answer|\n|-|-|\n|a \\| b is ___|**-**|", "f.md") == [Fact("a | b is ___", "-")]


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float32[pyarrow]", "float64"])
def test_a_narrow_float_reads_as_typed(load, dtype):
    table = pd.DataFrame({"prompt": ["Pi is"], "answer": pd.Series([3.14], dtype=dtype)})
    assert load_facts(table) == load(table.to_parquet(), "f.parquet") == [Fact("Pi is", "3.14")]
    assert load_facts(datasets.Dataset.from_pandas(table)) == [Fact("Pi is", "3.14")]


@pytest.mark.parametrize("name", ["own.csv", "own.xlsx", "own.json", "own.parquet"])
def test_own_headings(tmp_path, name):
    table = TABLE.set_axis(["Cue", "Ans"], axis=1).assign(answer="displaced")
    getattr(table, "to_" + name[4:].replace("xlsx", "excel"))(tmp_path / name)
    for source in (tmp_path / name, table):
        assert load_facts(source, columns={"prompt": "cue", "answer": "Ans"}) == FACTS
        with pytest.raises(ValueError, match=r"found .*'Cue', 'Ans'.*columns=.*--columns"):
            load_facts(source)
        with pytest.raises(ValueError, match="expected the columns Cue and answer and Who"):
            load_facts(source, columns={"prompt": "Cue", "subject": "Who"})
    with pytest.raises(ValueError, match="Unknown key of columns 'Ans'"):
        load_facts(table, columns={"Ans": "answer"})


@pytest.mark.parametrize(
    "cells",
    [
        {"answer": ["b", "c"]},
        {"answer": "['b', 'c']"},
        {"answer": "b", "Alias 1": "c"},
        {"answer": "b", "aliases": '["b", "c"]'},
    ],
)
def test_ways_to_give_aliases(cells):
    assert load_facts([{"prompt": "A is", "against": "d", **cells}]) == [
        Fact("A is", "b", aliases=["c"], against="d")
    ]


@pytest.mark.parametrize("note", ["«\xa0créé\xa0»", "————"])
def test_a_run_of_western_signs_is_no_chinese_word(load, note):
    rows = f"prompt,answer,note\nLima is in,Pérou,{note}\nThey serve coffee in,Cafés,\nZürich is in,Suisse,"
    assert [fact.answer for fact in load(rows.encode("cp1252"))] == ["Pérou", "Cafés", "Suisse"]


def test_unseen_characters_of_pasted_text_go(load):
    assert load("prompt,answer\nThe cap\xadital is,\u200eParis\u200b") == [Fact("The capital is", "Paris")]
