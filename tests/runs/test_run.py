import errno
import getpass
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import ffnmem
from ffnmem import Fact, Run, splits
from ffnmem.validation import NothingToRun
from tests.runs.stand_ins import FACTS, StandIn, computed, draw

DIRECT = draw(StandIn(), FACTS)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_real_verbs_give_the_direct_calls_tables(tiny, tmp_path, architecture, caplog):
    model, run = tiny(architecture), Run(tmp_path)
    backwards = Fact("[Y] is the capital of [X].", "Paris", subject="France")
    facts = [backwards, *ffnmem.load_facts("bundled", language="en", limit=19)]
    facts.append(facts[1])
    neurons = run.table("neurons", ffnmem.attribute, model, iter(facts), method="gradient", top_k=2)
    assert caplog.text.count("Skipped") == (architecture == "gpt2")
    assert_frame_equal(neurons, ffnmem.attribute(model, facts, method="gradient", top_k=2), atol=1e-4)
    effects = run.table("effects", ffnmem.ablate, model, facts[1:], neurons=neurons)
    assert_frame_equal(effects, ffnmem.ablate(model, facts[1:], neurons), atol=1e-5)
    assert_frame_equal(pd.read_parquet(tmp_path / "tables/effects.parquet"), effects)
    patched = run.table("patched", ffnmem.patch, model, facts[1], facts[1], [(0, 1)])
    assert_frame_equal(patched, ffnmem.patch(model, facts[1], facts[1], [(0, 1)]))


def test_a_run_with_nothing_to_run_says_so(tiny, tmp_path):
    facts = [Fact("[Y] is the capital of [X].", "Paris", subject=name) for name in ("France", "Italy")]
    with pytest.raises(NothingToRun, match="No prompt is usable"):
        Run(tmp_path).table("t", ffnmem.score, tiny("gpt2"), facts)


KILLED = """
import os, signal, sys
from ffnmem import Run
from tests.runs.stand_ins import FACTS, StandIn, draw

class Fatal(list):
    def __iadd__(self, facts):
        if FACTS[-1] in facts:
            os.kill(os.getpid(), signal.SIGKILL)
        return self

model = StandIn()
model.seen = Fatal()
Run(sys.argv[1]).table("t", draw, model, FACTS)
"""


def test_a_killed_run_resumes_with_only_the_missing_chunks(tmp_path):
    child = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL
    saved = max(int(path.name.split("-")[1]) for path in tmp_path.glob("chunks/*/*.zip"))
    assert 0 < computed(tmp_path) == len(FACTS) - saved
    assert computed(tmp_path) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"model": StandIn(weights=1)},
        {"seed": 1},
        {"facts": [*FACTS[:-1], replace(FACTS[-1], answer="another")]},
        {"facts": FACTS[::-1]},
    ],
)
def test_a_change_reuses_nothing_and_destroys_nothing(tmp_path, change, caplog):
    computed(tmp_path)
    assert computed(tmp_path, **change) == len(FACTS)
    (kept,) = tmp_path.glob("superseded/*.parquet")
    assert list(pd.read_parquet(kept)["value"]) == list(DIRECT["value"])
    assert kept.name in caplog.text
    assert computed(tmp_path, seed=0) == 0


def test_a_verb_that_shares_work_gets_enough_facts_at_a_time(tmp_path):
    @ffnmem.splits(fewest=5)
    def sizes(model, facts):
        return draw(model, facts).assign(size=len(facts))

    assert Run(tmp_path).table("t", sizes, StandIn(), FACTS)["size"].iloc[0] == 5


def test_runs_in_one_folder_share_the_work(tmp_path):
    model, tables = StandIn(), []
    threads = [
        threading.Thread(
            target=lambda name=name: tables.append(Run(tmp_path).table(name, draw, model, FACTS))
        )
        for name in "abca"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [table.equals(DIRECT) for table in tables] == [True] * 4
    assert model.seen == FACTS
    assert set(json.loads((tmp_path / "manifest.json").read_bytes())["results"]) == set("abc")


def test_a_full_disk_keeps_what_was_done(tmp_path, monkeypatch):
    def fsync(descriptor):
        if any(tmp_path.glob("chunks/*/*.zip")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"No space left.*kept"):
        patch.setattr(os, "fsync", fsync)
        computed(tmp_path)
    assert not list(tmp_path.rglob("*.tmp"))
    assert computed(tmp_path) == len(FACTS) - 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-30], lambda data: data[:500] + b"flipped" + data[507:]]
)
def test_a_damaged_chunk_is_computed_again(tmp_path, damage):
    computed(tmp_path)
    first = min(tmp_path.glob("chunks/*/*.zip"))
    first.write_bytes(damage(first.read_bytes()))
    assert computed(tmp_path) == 1


@pytest.mark.parametrize("content", ['{"format": 1, "res', "[]", '{"format": 1}', '{"format": 2}'])
def test_a_damaged_manifest_is_refused_and_loses_nothing(tmp_path, content):
    computed(tmp_path)
    (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(ValueError, match=r"manifest\.json"):
        Run(tmp_path)
    (tmp_path / "manifest.json").unlink()
    assert computed(tmp_path) == 0


def test_mistakes_are_named(tmp_path):
    (tmp_path / "README.md").write_text("Mine.")
    run = Run(tmp_path / "run")
    for mistake, message in [
        (lambda: Run(tmp_path), "no run made"),
        (lambda: Run(tmp_path / "README.md" / "run"), "Can't write"),
        (lambda: Run(run.folder, workers=0), "workers must be"),
        (lambda: Run(run.folder, workers=2, scheduler="tcp://127.0.0.1:1"), "not both"),
        (lambda: Run(run.folder, security=object()), "goes with scheduler"),
        (lambda: Run(run.folder, scheduler="tls://127.0.0.1:1", security="key.pem"), "distributed.Security"),
        (lambda: run.table("../t", draw, StandIn(), FACTS), "can't name a file"),
        (lambda: run.table("t", draw, "gpt2", FACTS), "load_model"),
        (lambda: run.table("t", lambda model, facts: 1, StandIn(), FACTS), "must return a DataFrame"),
        (lambda: run.table("t", lambda model, facts: 1, StandIn(), FACTS, k=1), "unexpected keyword"),
        (lambda: run.table("t", draw, StandIn(), [replace(fact, id="1") for fact in FACTS]), "have the id"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def test_the_manifest_has_provenance_and_nothing_private(tmp_path):
    secrets = {"token": "s3cret", "other": "hf_abcdef", "path": tmp_path, "where": [str(tmp_path)]}
    Run(tmp_path).table("t", draw, StandIn(), FACTS, controls=FACTS, method="specific", **secrets)
    text = (tmp_path / "manifest.json").read_text()
    assert not [word for word in ("s3cret", "hf_", tmp_path.name, getpass.getuser(), "第") if word in text]
    listed = json.loads(text)
    result = listed["results"]["t"]
    assert (listed["format"], result["model"]["revision"], result["data"]["count"]) == (
        1,
        StandIn.revision,
        40,
    )
    assert (result["options"]["seed"], result["options"]["method"]) == (0, "specific")
    assert {"torch", "ffnmem", "git_commit"} <= listed["environment"].keys()


@dataclass(frozen=True)
class Judged:
    rows: pd.DataFrame
    k: int

    @property
    def summary(self):
        return self.rows[["value"]].mean().to_frame("mean")


@splits(prepare=lambda model, arguments: {"controls": arguments["controls"] or arguments["facts"]})
def judge(model, facts, *, controls=None):
    rows = draw(model, facts)
    return Judged(rows.assign(value=rows["value"] - draw(model, controls or facts)["value"].max()), 3)


def test_several_tables_with_a_default_from_the_whole_input(tmp_path):
    judged, direct = Run(tmp_path).table("j", judge, StandIn(), FACTS), judge(StandIn(), FACTS)
    assert_frame_equal(judged.rows, direct.rows)
    assert judged.k == 3
    assert list(pd.read_parquet(tmp_path / "tables/j.summary.parquet")["mean"]) == list(
        direct.summary["mean"]
    )


@pytest.mark.parametrize("rules", [{"together": lambda fact: fact.relation}, {"whole": True}])
def test_a_group_is_never_split(tmp_path, rules):
    @splits(**rules)
    def centred(model, facts):
        table = draw(model, facts)
        return table.assign(value=table.groupby([fact.relation for fact in facts])["value"].rank())

    assert computed(tmp_path, verb=centred, facts=FACTS[3:20] + FACTS[:3] + FACTS[20:]) == 40
    assert (len(list(tmp_path.glob("chunks/*/*.zip"))) == 1) == ("whole" in rules)


def test_an_undeclared_verb_is_run_whole(tmp_path):
    def average(model, facts):
        return draw(model, facts)[["value"]].mean().to_frame("mean")

    assert computed(tmp_path, verb=average) == len(FACTS)
    assert json.loads((tmp_path / "manifest.json").read_bytes())["results"]["t"]["data"]["count"] == len(
        FACTS
    )
    computed(tmp_path, verb=lambda model, series: series.to_frame("v"), facts=pd.Series({"a": 1, "b": 2}))


def test_facts_without_rows_are_merged_saved_and_hashed(tmp_path):
    @splits()
    def sparse(model, facts):
        table = draw(model, facts)
        kept = table[table["value"] > DIRECT["value"][0]].reset_index(drop=True)
        kept.attrs = {"facts_without_rows": [f.id for f in facts if f.id not in set(kept["fact"])], "k": 1}
        return kept

    direct = sparse(StandIn(), FACTS)
    assert Run(tmp_path).table("t", sparse, StandIn(), FACTS).attrs == direct.attrs
    assert pd.read_parquet(tmp_path / "tables/t.parquet").attrs == direct.attrs
    assert computed(tmp_path, neurons=direct) == len(FACTS)
    direct.attrs["facts_without_rows"].pop()
    assert computed(tmp_path, neurons=direct) == len(FACTS)


def test_the_facts_of_a_chunk_with_nothing_to_run_have_no_rows(tmp_path):
    @splits()
    def neurons(model, facts):
        if facts == FACTS[:1]:
            raise NothingToRun("No prompt is usable.")
        return draw(model, facts).assign(layer=0, neuron=1)

    table = Run(tmp_path).table("t", neurons, StandIn(), FACTS[:2])
    assert table.attrs == {"facts_without_rows": [FACTS[0].id]}


def test_a_table_splits_by_rows(tmp_path):
    @splits()
    def doubled(model, neurons):
        return neurons.reset_index(drop=True) * 2

    neurons = pd.DataFrame({"layer": range(30), "neuron": 1}, index=range(60, 0, -2))
    assert_frame_equal(Run(tmp_path).table("t", doubled, StandIn(), neurons), doubled(None, neurons))


def scan(model, neurons, corpus, *, top_k=3):
    model.seen += corpus
    return {"best": pd.DataFrame({"text": sorted(corpus)[-top_k:]}), "count": len(corpus)}


def keep_best(parts, arguments):
    assert len(parts) == 2
    best = pd.concat([part["best"] for part in parts]).sort_values("text").tail(arguments["top_k"])
    return {"best": best.reset_index(drop=True), "count": sum(part["count"] for part in parts)}


@splits(
    over="corpus",
    stream=True,
    part=scan,
    merge=keep_best,
    finish=lambda model, merged, arguments: merged["best"].assign(of=merged["count"]),
)
def last_texts(model, neurons, corpus, *, top_k=3):
    raise AssertionError("Run calls the part.")


def test_a_stream_is_merged_as_it_goes_and_checked_when_resumed(tmp_path):
    def scanned(texts):
        model = StandIn()
        table = Run(tmp_path).table("t", last_texts, model, [(0, 1)], iter(texts), top_k=2)
        assert table.to_dict("list") == {"text": sorted(texts)[-2:], "of": [len(texts)] * 2}
        return len(model.seen)

    texts = [f"text {n * 37 % 500}" for n in range(500)]
    assert [scanned(texts), scanned(texts), scanned(["zebra", *texts[1:]])] == [500, 0, 1]
    assert scanned(texts[:100]) < 100


def test_a_stream_is_read_no_further_than_the_chunk_in_hand(tmp_path):
    model, lags = StandIn(), []

    def texts():
        for index in range(100):
            lags.append(index - len(model.seen))
            yield "text"

    Run(tmp_path).table("t", last_texts, model, None, corpus=texts())
    assert lags[:3] == [0, 0, 1]


def test_a_table_too_large_for_memory_is_refused_after_a_few_facts(tmp_path, monkeypatch):
    monkeypatch.setattr("ffnmem.validation.MOST_ROWS", len(FACTS) - 1)
    model = StandIn()
    with pytest.raises(ValueError, match=f"about {len(FACTS)} rows"):
        Run(tmp_path).table("t", draw, model, FACTS)
    assert len(model.seen) < len(FACTS)


def test_saving_loses_no_numbers(tmp_path):
    run, table = Run(tmp_path), pd.DataFrame({"layer": [3, 3, 5], "score": [0.1, 0.6, 0.7]})
    for given, expected in [
        (pd.Series({1984: 0.5, 2001: 0.7}), [[1984, 0.5], [2001, 0.7]]),
        (table[1:], [[3, 0.6], [5, 0.7]]),
        (table[["score"]][::-1], [[0.7], [0.6], [0.1]]),
        (table.groupby("layer")["layer"].count(), [[3, 2], [5, 1]]),
        (
            table.groupby(pd.cut(table["score"], [0.0, 0.5, 1.0])).size(),
            [["(0.0, 0.5]", 1], ["(0.5, 1.0]", 2]],
        ),
    ]:
        run.save("t", given)
        assert pd.read_parquet(tmp_path / "tables/t.parquet").to_numpy().tolist() == expected
    with pytest.raises(ValueError, match="holds no table"):
        run.save("numbers", {"accuracy": 0.5})
    (tmp_path / "manifest.json").unlink()  # the repair of a damaged one
    Run(tmp_path)


def test_a_verbs_own_facts_option_reaches_it(tiny, tmp_path):
    model, options = tiny("gpt2"), {"facts": Fact("It is", "Paris"), "top_k": 2}
    table = Run(tmp_path).table("t", ffnmem.project_values, model, [(0, 1)], **options)
    assert_frame_equal(table, ffnmem.project_values(model, [(0, 1)], **options))
