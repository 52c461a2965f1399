"""The `ffnmem` command. It imports the rest only once it has work to do."""

import io
import re
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ffnmem
from ffnmem.facts.wording import is_chinese
from ffnmem.validation import check_choice

CHINESE_MODEL, OTHER_MODEL = "google-bert/bert-base-chinese", "openai-community/gpt2-medium"
DATASET_TEXTS = 2000

Device = Annotated[str | None, Option(help="cpu, cuda or mps.", show_default="a GPU if there is one")]
Dtype = Annotated[str | None, Option(help="fp32, bf16 or fp16.", show_default="fp32 up to 2B parameters")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
Seed = Annotated[int, Option(help="Seed of every random choice.")]
Encoding = Annotated[str | None, Option(help="The file's encoding, such as gbk.", show_default="detected")]
Columns = Annotated[list[str] | None, Option(help="The table's own headings, such as prompt=Q,answer=Ans.")]
System = Annotated[str | None, Option(help="A chat model's system prompt.")]
Chat = Annotated[bool, Option(help="Put questions through the model's chat template, if it has one.")]
Thinking = Annotated[bool, Option("--thinking", help="Let a chat model think before it replies.")]
MODEL_HELP = "A Hugging Face name or a folder."

app = typer.Typer(
    help="Find, test and rewrite the facts stored in a transformer's FFN layers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def probe(
    prompt: Annotated[str, Argument(help="Such as 法国的首都是. [Y] marks an answer that isn't last.")],
    answer: Annotated[str | None, Option(show_default="the bundled fact's, or the model's own")] = None,
    subject: Annotated[str | None, Option(help="What the fact is about, as the prompt names it.")] = None,
    model: Annotated[str | None, Option(help=MODEL_HELP, show_default="by the prompt's language")] = None,
    out: Annotated[Path | None, Option(help="Folder for the report.", show_default="out/PROMPT")] = None,
    paraphrase: Annotated[list[str] | None, Option(help="Another wording. Give it once for each.")] = None,
    relation: Annotated[str | None, Option(help="The relation's name among the controls.")] = None,
    controls: Annotated[str | None, Option(help="A file of related facts.", show_default="bundled")] = None,
    against: Annotated[str | None, Option(help="A rival answer, to find the neurons that favour it.")] = None,
    corpus: Annotated[str | None, Option(help="A file or a datasets id, to seek triggers in.")] = None,
    reply: Annotated[str | None, Option(help="The start of a chat model's reply.")] = None,
    system: System = None,
    chat: Chat = True,
    thinking: Thinking = False,
    columns: Columns = None,
    encoding: Encoding = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    trust_remote_code: Trust = False,
) -> None:
    """Say whether one fact is stored in the FFN weights, and find its neurons and its circuit."""
    # What can be refused without a model is refused before one is loaded.
    ffnmem.Fact(prompt, "?" if answer is None else answer, subject=subject)
    texts = None if corpus is None else _texts(corpus, _headings(columns), encoding)
    others = (
        None
        if controls is None
        else ffnmem.load_facts(
            controls, columns=_headings(columns) if corpus is None else None, encoding=encoding
        )
    )
    folder = out or Path("out", re.sub(r"\W+", "-", prompt)[:40].strip("-") or "probe")
    if out is not None:
        ffnmem.Run(out)
    if model is None:
        model = CHINESE_MODEL if is_chinese(prompt) else OTHER_MODEL
        print(f"Using {model}. Choose another with --model.", file=sys.stderr)
    loaded = ffnmem.load_model(
        model,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        chat=None if chat else False,
        system=system,
        thinking=thinking,
    )

    from ffnmem.recipes.asking import fact_for

    asked = fact_for(
        loaded, prompt, answer, subject, paraphrases=paraphrase or (), relation=relation, reply=reply
    )
    fact = asked.fact if against is None else replace(asked.fact, against=against)
    for note in asked.notes:
        print(note, file=sys.stderr)
    result = ffnmem.probe(loaded, fact, corpus=texts, seed=seed, controls=others, own_answer=asked.own_answer)
    try:
        print(result, end="\n\n", flush=True)
    finally:  # a closed pipe, as after `| head`, mustn't cost the results
        page = result.save(folder)
    print(f"Report: {page}")


@app.command()
def study(
    facts: Annotated[str, Argument(help='A table, a published data set\'s file or folder, or "bundled".')],
    model: Annotated[str, Option(help=MODEL_HELP)],
    out: Annotated[Path, Option(help="Folder for the run. The same command resumes it.")],
    limit: Annotated[int | None, Option(help="Sample this many facts, evenly over relations.")] = None,
    relations: Annotated[list[str] | None, Option(help="Only these, separated by commas.")] = None,
    language: Annotated[str | None, Option(help="Only this language, such as zh or en.")] = None,
    workers: Annotated[int | None, Option(help="Compute on this many local processes.")] = None,
    scheduler: Annotated[str | None, Option(help="Compute on the Dask cluster at this address.")] = None,
    system: System = None,
    chat: Chat = True,
    thinking: Thinking = False,
    columns: Columns = None,
    encoding: Encoding = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    trust_remote_code: Trust = False,
) -> None:
    """Find which facts a model knows, test their neurons against controls, and write a report."""
    chosen = ffnmem.load_facts(
        facts,
        relations=_names(relations),
        language=language,
        limit=limit,
        seed=seed,
        columns=_headings(columns),
        encoding=encoding,
    )
    with ffnmem.Run(out, workers=workers, scheduler=scheduler) as run:
        loaded = ffnmem.load_model(
            model,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            chat=None if chat else False,
            system=system,
            thinking=thinking,
        )
        print(*ffnmem.study(loaded, chosen, run, seed=seed), sep="\n", end="\n\n")
    print(f"Report: {run.folder / 'report.html'}")


@app.command()
def edit(
    rewrites: Annotated[str, Argument(help="A table with a new_answer column, or a published data set.")],
    model: Annotated[str, Option(help=MODEL_HELP)],
    out: Annotated[Path, Option(help="Folder for the edit file and the report. The same command resumes.")],
    export: Annotated[
        str | None, Option(metavar="[FOLDER]", help="Also write the edited model, by default to OUT/model.")
    ] = None,
    after: Annotated[Path | None, Option(help="An edit file of this model, to continue.")] = None,
    method: Annotated[str | None, Option(help="memit or rome.", show_default="memit, or --after's")] = None,
    layers: Annotated[str | None, Option(help="Such as 3,4,5.", show_default="the method's")] = None,
    batch_size: Annotated[int, Option(min=1, help="Rewrites to make between saves.")] = 25,
    corpus: Annotated[str | None, Option(help="A file or a datasets id, of text to leave alone.")] = None,
    controls: Annotated[str | None, Option(help="A file of related facts.", show_default="bundled")] = None,
    limit: Annotated[int | None, Option(help="Sample this many rewrites, evenly over relations.")] = None,
    relations: Annotated[list[str] | None, Option(help="Only these, separated by commas.")] = None,
    language: Annotated[str | None, Option(help="Only this language, such as zh or en.")] = None,
    system: System = None,
    chat: Chat = True,
    thinking: Thinking = False,
    columns: Columns = None,
    encoding: Encoding = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    trust_remote_code: Trust = False,
) -> None:
    """Give facts new answers in the FFN weights, test what the model then says, and write a report."""
    if method is not None:
        check_choice("method", method, ("memit", "rome"))
    if layers is not None and not re.fullmatch(r"\d+(?:[,，] ?\d+)*", layers):
        raise ValueError(f"--layers takes numbers separated by commas, not {layers!r}.")
    chosen = ffnmem.load_rewrites(
        rewrites,
        relations=_names(relations),
        language=language,
        limit=limit,
        seed=seed,
        columns=_headings(columns),
        encoding=encoding,
    )
    texts = None if corpus is None else _texts(corpus, {}, None)
    others = None if controls is None else ffnmem.load_facts(controls)

    from ffnmem.recipes.rewriting import EDIT_FILE, checked_run, rewrite_and_report

    folder = None if export is None else Path(export or out / "model").expanduser()
    earlier = None if after is None else ffnmem.Edit.load(after)
    run = checked_run(out, folder, after)
    loaded = ffnmem.load_model(
        model,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        chat=None if chat else False,
        system=system,
        thinking=thinking,
    )
    if texts is None and loaded.masked:
        print("Sparing the package's few pages of text. More, with --corpus, is safer.", file=sys.stderr)
        texts = list(ffnmem.read_corpus(None))
    findings = rewrite_and_report(
        loaded,
        chosen,
        run,
        export=folder,
        on_batch=lambda row: print(
            "Saved {edits:,} edits, of which {mean:.0f}% hold.".format(**row), file=sys.stderr
        ),
        batch_size=batch_size,
        after=earlier,
        method=method,
        layers=None if layers is None else list(map(int, re.findall(r"\d+", layers))),
        corpus=texts,
        controls=others,
        seed=seed,
    )
    print(*findings, sep="\n", end="\n\n")
    print(f"Edit: {run.folder / EDIT_FILE}")
    if folder is not None:
        print(f"Model: {folder}")
    print(f"Report: {run.folder / 'report.html'}")


@app.command()
def report(folder: Annotated[Path, Argument(help="A folder that a command or Run wrote.")]) -> None:
    """Redraw a run's figures and pages from its saved tables, with no model."""
    print(f"Report: {ffnmem.report(folder)}")


def _texts(corpus: str, columns: dict[str, str], encoding: str | None) -> list[str]:
    """A file's texts, or the first of a data set's, whose id has the form owner/name."""
    if not re.fullmatch(r"[\w-]+/[\w-][\w.-]*", corpus) or Path(corpus).parent.is_dir():
        return list(ffnmem.read_corpus(corpus, columns=columns, encoding=encoding))
    from ffnmem.facts.frames import hub_dataset

    splits = hub_dataset(corpus)
    rows = splits["train"] if "train" in splits else next(iter(splits.values()))
    print(f"Reading the first {DATASET_TEXTS:,} texts of {corpus}.", file=sys.stderr)
    return list(islice(ffnmem.read_corpus(rows, columns=columns), DATASET_TEXTS))


def _names(options: list[str] | None) -> list[str] | None:
    return [name.strip() for listed in options or () for name in re.split("[,，]", listed)] or None


def _with_export_folder(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --export gets an empty one."""
    following = [*arguments[1:], "--"]
    bare = (
        one == "--export" and after.startswith("--") for one, after in zip(arguments, following, strict=False)
    )
    return ["--export=" if is_bare else one for one, is_bare in zip(arguments, bare, strict=True)]


def _headings(options: list[str] | None) -> dict[str, str]:
    """A comma starts a new pair only before a name and "=", so that a heading may hold one."""
    pairs = [
        pair.partition("=") for listed in options or () for pair in re.split(r"[,，](?=\s*\w+\s*=)", listed)
    ]
    if not all(heading for _, _, heading in pairs):
        raise ValueError("--columns takes pairs such as prompt=Q,answer=Ans.")
    return {column.strip(): heading for column, _, heading in pairs}


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # Windows gives redirected output a code page such as cp1252, which has no Chinese and no arrows.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        app(_with_export_folder(sys.argv[1:]))
    except (ValueError, OSError) as error:
        sys.exit(f"ffnmem: {' '.join(str(error).splitlines())}")
