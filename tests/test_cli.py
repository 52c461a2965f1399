import io
import re
import subprocess
import sys

import pandas as pd
import pytest

import ffnmem
from ffnmem import Fact, cli
from ffnmem.recipes import rewriting
from ffnmem.recipes.asking import fact_for
from tests import planted


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["ffnmem", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr()

    return run


def test_probe_says_first_that_the_fact_is_unknown_and_saves_a_report(command, tiny_folder, tmp_path):
    code, printed = command("probe", "法国的首都是", "--model", tiny_folder("bert"))
    assert code == 0
    assert printed.out.startswith("No. The model does not know this fact")
    assert printed.err.splitlines() == [
        "Took the answer 巴黎, the subject 法国 and 8 more wordings from the bundled fact capital/France/zh."
    ]
    folder = tmp_path / "out" / "法国的首都是"
    drawn = {path.stem for path in folder.glob("figures/*.png")}
    assert drawn == {"verdict", "top_neurons", "attribution_map", "ablation_curve", "trace_map", "logit_lens"}
    assert set(pd.read_parquet(folder / "tables/ablation.parquet")["k"]) == {1, 2, 5, 10, 20, 50, 100}

    (folder / "figures/verdict.png").unlink()
    assert command("report", folder)[0] == 0
    assert (folder / "figures/verdict.png").exists()


def test_probe_saves_its_results_though_its_reader_has_left(tiny_folder, tmp_path):
    arguments = [
        "probe",
        "Rome is in",
        "--answer",
        "Italy",
        "--model",
        tiny_folder("gpt2"),
        "--out",
        tmp_path,
    ]
    program = [sys.executable, "-c", "from ffnmem.cli import main; main()", *arguments]
    with subprocess.Popen(program, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (tmp_path / "report.html").exists()


def test_a_probe_shows_users_text_as_text(tiny):
    page = ffnmem.probe(tiny("gpt2"), Fact("<b>$x$ is", "=1"))._repr_html_()
    assert "&lt;b&gt;$x$ is" in page
    assert "<b>$x$" not in page
    assert page.count("<img") == 5


@pytest.mark.parametrize(
    ("subject", "cause"), [("Spain", "not in the prompt"), ("🥐", "not in bert's vocabulary")]
)
def test_probe_refuses_a_subject_that_the_model_cannot_see(tiny, subject, cause):
    with pytest.raises(ValueError, match=cause):
        ffnmem.probe(tiny("bert"), Fact("🥐 is from", "Paris", subject=subject))


def test_study_leads_with_the_verdict_and_survives_an_unusable_fact(command, tmp_path):
    facts = [*planted.FACTS[:18:3], Fact("[X] likes", "durians", subject="Farmer Zoe", id="odd")]
    rows = [(f.id, prompt, f.answer, f.subject, f.relation) for f in facts for prompt in f.prompts]
    table = pd.DataFrame(rows, columns=["id", "prompt", "answer", "subject", "relation"])
    table.to_csv(tmp_path / "facts.csv", index=False)
    code, printed = command("study", "facts.csv", "--model", planted.save(tmp_path / "m"), "--out", "run")
    assert code == 0
    assert printed.out.startswith("Are these 6 facts stored in the FFN weights? Yes for 6,")
    assert "1 of 7 facts were left out because the model can't take them" in printed.out
    assert {path.stem for path in tmp_path.glob("run/figures/*.png")} == {"verdict", "trace"}


@pytest.fixture
def edit_command(command, tmp_path):
    facts = planted.FACTS[:27:9]
    rows = [
        (f.prompt, f.answer, f.subject, planted.FRUITS[planted.FRUITS.index(f.answer) - 1]) for f in facts
    ]
    table = pd.DataFrame(
        [*rows, ("It is", "figs", "", "pears")], columns=["prompt", "answer", "subject", "new_answer"]
    )
    table.to_csv(tmp_path / "r.csv", index=False)
    (tmp_path / "text.txt").write_text("\n".join(f"{f.prompts[0]} {f.answer}" for f in planted.FACTS))
    model = ["--model", planted.save(tmp_path / "m"), "--corpus", "text.txt", "--layers", planted.LAYER]
    return lambda *more: command("edit", "r.csv", *model, "--batch-size", 2, *more)


def test_edit_resumes_where_it_stopped_and_exports_the_edited_model(edit_command, monkeypatch, tmp_path):
    batches = []

    def interrupted_once(model, batch, **options):
        batches.append(len(batch))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return ffnmem.edit(model, batch, **options)

    monkeypatch.setattr(rewriting, "edit", interrupted_once)
    assert edit_command("--out", "run")[0] != 0
    for _ in range(2):
        code, printed = edit_command("--export", "--out", "run")
        assert code == 0
    assert batches == [2, 1, 1]
    assert printed.out.startswith("m now generates the new answer for 3 of 3 rewrites.\n0 of 2 earlier edits")
    assert "1 of 4 rewrites were left out" in printed.out
    assert pd.read_csv(tmp_path / "run/summaries/retention.csv")["edits"].tolist() == [2, 3]
    facts = [rewrite.new_fact for rewrite in ffnmem.Edit.load(tmp_path / "run/edit.safetensors").rewrites]
    assert ffnmem.score(ffnmem.load_model(tmp_path / "run/model"), facts)["correct"].tolist() == [True] * 3

    first = (tmp_path / "run/edit.safetensors").read_bytes()
    assert "which it continues" in edit_command("--out", "run", "--after", "run/edit.safetensors")[0]
    assert edit_command("--out", "run", "--limit", 2)[0] == 0
    assert [path.read_bytes() for path in tmp_path.glob("run/superseded/edit-*")] == [first]


@pytest.mark.parametrize("name", ["run/edit.safetensors", "run/README.md", "run/model/config.json"])
def test_edit_writes_over_no_file_of_the_users(edit_command, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("mine")
    assert re.search("another folder|to a new one", edit_command("--out", "run", "--export")[0])
    assert [path.read_text() for path in (tmp_path / "run").rglob("*.*")] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["probe", "a", "--answer", " "], "answer to 'a' is empty"),
        (["probe", "a", "--model", "./nowhere"], "no folder"),
        (["probe", "a", "--corpus", "nothing.txt"], "nothing.txt"),
        (["study", "nothing.csv", "--model", "m", "--out", "o"], "nothing.csv"),
        (["study", "bundled", "--model", "m", "--out", "o", "--columns", "Ans"], "takes pairs"),
        (["edit", "bundled", "--model", "m", "--out", "o"], "no new answers"),
        (["edit", "r.csv", "--model", "m", "--out", "o", "--layers", "3-5"], "--layers takes"),
        (["edit", "r.csv", "--model", "m", "--out", "o", "--method", "ROME"], "Unknown method"),
        (["report", "."], "not a run folder"),
    ],
)
def test_a_mistake_is_one_line(command, arguments, cause):
    message = command(*arguments)[0]
    assert cause in message
    assert "\n" not in message


def test_columns_and_encoding_reach_the_readers(command, monkeypatch, tmp_path):
    (tmp_path / "f.csv").write_text('"Q, long",Ans\nWater is,水', "gbk")
    given = []
    monkeypatch.setattr(ffnmem, "load_model", lambda *_, **__: None)
    monkeypatch.setattr(ffnmem, "study", lambda model, facts, run, seed: given.extend(facts) or [])
    options = ["--model", "m", "--encoding", "gbk", "--columns"]
    assert command("study", "f.csv", "--out", "o", *options, "prompt=Q, long,answer=Ans")[0] == 0
    assert given == [Fact("Water is", "水")]
    assert "Body" in command("probe", "a", "--corpus", "f.csv", *options, "text=Body")[0]


def test_output_redirected_in_cp1252_keeps_its_chinese(command, monkeypatch):
    monkeypatch.setattr(ffnmem, "report", lambda folder: "巴黎 → report.html")
    with monkeypatch.context() as redirected:
        redirected.setattr(
            sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
        )
        assert command("report", ".")[0] == 0
    assert "巴黎 →" in stream.buffer.getvalue().decode()


def test_help_loads_neither_torch_nor_pandas():
    check = "import sys, ffnmem.cli; sys.exit('torch' in sys.modules or 'pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_typed_prompt_finds_its_bundled_fact_unless_the_answer_differs(tiny):
    fact = fact_for(tiny("bert"), "法国的首都是[MASK]。", None, None)[0]
    assert (fact.answer, fact.subject, len(fact.prompts)) == ("巴黎", "法国", 9)
    assert fact_for(tiny("bert"), "法国的首都是", "伦敦", None).fact == Fact(
        "法国的首都是", "伦敦", subject="法国"
    )


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("google-bert/bert-base-chinese", "故宫位于中国的首都", "北京"),
        ("openai-community/gpt2", "President Barack", "Obama"),
    ],
)
def test_without_an_answer_the_models_own_is_used(real, name, prompt, answer):
    assert fact_for(real(name), prompt, None, None)[0].answer == answer
