import gzip
import json
import tracemalloc
from itertools import count, islice

import datasets
import pandas as pd
import pytest

from ffnmem import load_facts, read_corpus
from ffnmem.facts import text_files
from ffnmem.facts.corpus import LONGEST, bundled_corpus
from ffnmem.facts.wording import is_chinese

TEXTS = ["上午下了一场小雨，路上的人不多。", 'He said, "NA; none."', "007"]


def test_the_bundled_corpus_is_in_two_languages_and_names_no_bundled_subject():
    assert [is_chinese(text) for text in read_corpus(None)] == [False, True] * len(bundled_corpus("en"))
    assert bundled_corpus("zh") == bundled_corpus(None)[1::2]
    whole = "".join(bundled_corpus(None))
    assert not [fact.subject for fact in load_facts("bundled") if fact.subject in whole]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk"])
def test_a_line_is_a_text_in_files_longer_than_the_sample(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 256)
    path = tmp_path / "wiki.raw"
    path.write_bytes("\r\n \r\n".join(TEXTS * 20).encode(encoding))
    assert list(read_corpus(str(path))) == TEXTS * 20


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "json", "jsonl", "parquet"])
def test_table_files(tmp_path, suffix):
    table, path = pd.DataFrame({"number": [1, 2, 3], "正文": TEXTS}), tmp_path / f"corpus.{suffix}"
    if suffix.startswith("json"):
        table.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        getattr(table, f"to_{suffix}".replace("xlsx", "excel"))(path)
    assert list(read_corpus(path)) == TEXTS


@pytest.mark.parametrize(
    "document", [TEXTS, {"data": [{"paragraphs": [{"context": text} for text in TEXTS]}]}]
)
def test_json_list_and_squad_layout(tmp_path, document):
    (tmp_path / "corpus.json").write_text(json.dumps(document))
    assert list(read_corpus(tmp_path / "corpus.json")) == TEXTS


def test_tables_in_memory():
    table = pd.DataFrame({"text": [*TEXTS, None]})
    dataset = datasets.Dataset.from_pandas(table)
    for corpus in (table, table["text"], dataset, dataset["text"], dataset.to_iterable_dataset()):
        assert list(read_corpus(corpus)) == TEXTS


def test_packed_files_own_headings_and_a_given_encoding(tmp_path):
    (tmp_path / "corpus.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    assert list(read_corpus(tmp_path / "corpus.txt.gz")) == TEXTS
    (tmp_path / "corpus.csv").write_text("text,Body\nno,水", "gbk")
    assert list(read_corpus(tmp_path / "corpus.csv", columns={"text": "Body"}, encoding="gbk")) == ["水"]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_the_encoding_shows_only_after_much_plain_text(tmp_path, encoding):
    plain = "x" * (text_files._SAMPLE_BYTES - 1) + "\n"
    (tmp_path / "late.txt").write_text(plain * 3 + TEXTS[0], encoding)
    assert list(read_corpus(tmp_path / "late.txt"))[-1] == TEXTS[0]


@pytest.mark.parametrize(("unit", "joint"), [("whole words ", " "), ("下了一场雨。", ""), ("x", "")])
def test_a_long_text_comes_in_pieces_that_lose_nothing(tmp_path, unit, joint):
    text = (unit * (3 * LONGEST // len(unit) + 7)).strip()
    (tmp_path / "long.txt").write_text(f"{text}\nnext", "utf-8")
    *pieces, last = read_corpus(tmp_path / "long.txt")
    assert (joint.join(pieces), last) == (text, "next")
    assert max(map(len, pieces)) <= LONGEST
    assert list(read_corpus([text])) == list(read_corpus(pieces)) == pieces


def test_a_long_line_is_never_held_whole(tmp_path):
    (tmp_path / "line.txt").write_text("word " * 2_000_000)
    tracemalloc.start()
    words = sum(piece.count("word") for piece in read_corpus(tmp_path / "line.txt"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert words == 2_000_000
    assert peak < 5_000_000


def test_it_streams(tmp_path):
    assert list(islice(read_corpus(map(str, count())), 2)) == ["0", "1"]
    (tmp_path / "corpus.jsonl").write_text('{"text": "first"}\n{broken')
    assert next(read_corpus(tmp_path / "corpus.jsonl")) == "first"


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("Some ordinary text.", "names no file"),
        ("long " * 2000, "names no file"),
        ([" "], "holds no text"),
        (["a", 5], "row 1: expected a text"),
        ([{"body": "a"}], "expected the columns text.*columns="),
        (5, "must be a path"),
    ],
    ids=range(6),
)
def test_bad_corpora(corpus, message):
    with pytest.raises(ValueError, match=message):
        list(read_corpus(corpus))
