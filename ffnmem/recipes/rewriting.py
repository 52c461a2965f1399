"""`edit_in_batches`, and the `ffnmem edit` command's pipeline: many edits, resumably, with a report."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import pandas as pd

from ffnmem import plot
from ffnmem.editing.edits import Edit
from ffnmem.editing.evaluation import evaluate_edit
from ffnmem.editing.methods import edit
from ffnmem.editing.metrics import Evaluation
from ffnmem.editing.training_prompts import Rewrites, as_rewrites, write_at
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.facts.rewrite import Rewrite
from ffnmem.model.chat import fetch_replies
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import check_subject, encode_fact, first_prompt
from ffnmem.progress import progress
from ffnmem.reports.pages import Section
from ffnmem.runs import ledger, source, store
from ffnmem.runs.keys import digest
from ffnmem.runs.run import Run
from ffnmem.statistics import interval
from ffnmem.validation import check_count, first_few, usable

EDIT_FILE = "edit.safetensors"
_GENERATED = ("efficacy_generated", "paraphrase_generated", "neighborhood_generated", "spillover")
_CONSEQUENCES = {
    "portability": "questions that should follow from an edit",
    "multi_hop": "multi-hop questions",
    "reversed": "reversed questions",
}

log = logging.getLogger(__name__)


def edit_in_batches(
    model: Model,
    rewrites: Rewrites,
    run: Run | str | os.PathLike[str],
    *,
    batch_size: int = 25,
    after: Edit | None = None,
    on_batch: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> tuple[Edit, pd.DataFrame]:
    """Call `edit(..., after=)` on each batch of rewrites in turn, by default with MEMIT.

    Returns the whole edit and a table of retention, with a row for each batch. `edits` counts the rewrites
    made so far, and `mean` is the percentage of them whose new answer is the model's top answer, with a 95%
    interval from `low` to `high`. `failed` and `lost` count the facts in `Edit.failed` and `Edit.lost`.
    `on_batch` is called with each new row.

    The latest edit is saved in the run's `chunks/` folder. Repeating an interrupted call therefore resumes
    it, and rewrites that are appended to the list don't cause the earlier full batches to be computed again.
    """
    check_count("batch_size", batch_size)
    run, given = run if isinstance(run, Run) else Run(run), as_rewrites(rewrites)
    options = {name: list(own) if isinstance(own, Iterator) else own for name, own in options.items()}
    if after is None and options.get("method") is None:
        options["method"] = "memit"
    as_facts(rewrite.fact for rewrite in given)  # refuses two facts with one id, before the slow work
    batches = [given[start : start + batch_size] for start in range(0, len(given), batch_size)]
    first = digest([source.running(), model.fingerprint(), after, options])
    keys = list(accumulate(batches, lambda key, batch: digest([key, batch]), initial=first))[1:]
    folder = run.folder / "chunks" / f"edit-{first}"
    with store.locked(folder), progress("Editing", len(given)) as advance:
        made, rows = _latest(folder, keys) or (after, [])
        advance(sum(map(len, batches[: len(rows)])))
        for number in range(len(rows), len(batches)):
            made = edit(model, batches[number], after=made, **options)
            rows.append(_retention(made))
            store.write(folder / f"{keys[number]}.json", json.dumps(rows).encode())
            made.save(folder / f"{keys[number]}.safetensors")
            for path in folder.glob(f"{keys[number - 1]}.*") if number else ():
                path.unlink()
            advance(len(batches[number]))
            if on_batch:
                on_batch(rows[-1])
    assert made is not None
    return made, pd.DataFrame(rows)


def _retention(made: Edit) -> dict[str, Any]:
    mean, low, high = interval([100 * (rewrite.fact.id not in made.failed) for rewrite in made.rewrites])
    counts = {"failed": len(made.failed), "lost": len(made.lost)}
    return {"edits": len(made.rewrites), "mean": mean, "low": low, "high": high, **counts}


def _latest(folder: Path, keys: Sequence[str]) -> tuple[Edit, list[dict[str, Any]]] | None:
    """The furthest saved batch that is whole."""
    for key in reversed(keys):
        with suppress(OSError, ValueError):
            rows = json.loads((folder / f"{key}.json").read_bytes())
            return Edit.load(folder / f"{key}.safetensors"), rows
    return None


def checked_run(out: Path, export: Path | None, after: Path | None) -> Run:
    """The run in `out`. Refuses, before any work, to write over what this command didn't write."""
    out = out.expanduser()
    path = out / EDIT_FILE
    if after is not None and after.expanduser().resolve() == path.resolve():
        raise ValueError(
            f"The new edit would take the place of {after}, which it continues. Use another folder."
        )
    if path.exists() and not any(out.glob("chunks/edit-*/*.safetensors")):
        raise ValueError(f"{path} exists, and this command didn't make it. Use another folder.")
    if export is not None and out.resolve().is_relative_to(export.resolve()):
        raise ValueError(f"The model needs a folder of its own, and {export} holds the report.")
    if export is not None and _occupied(export) and not _export_mark(out, export).exists():
        raise ValueError(f"{export} exists and is not an empty folder. Export to a new one.")
    return Run(out)


def rewrite_and_report(
    model: Model, rewrites: Sequence[Rewrite], run: Run, *, export: Path | None = None, **options: Any
) -> list[str]:
    """Make the edit, save it, evaluate it and write the report. Returns the report's findings."""
    usable, notes = _usable(model, as_rewrites(rewrites))
    made, curve = edit_in_batches(model, usable, run, **options)
    _save(made, run)
    found = run.table("evaluation", _evaluate, model, usable, made=made, controls=options.get("controls"))
    run.save("scores", found.summary, summary=True)
    run.save("retention", curve, summary=True)
    run.figure("retention", plot.edit_retention, "retention", title=f"Edits of {model.name} that hold")
    title = "Generated answers after the edit, with 95% intervals"
    run.figure("scores", plot.edit_scores, "scores", measures=_GENERATED, title=title)
    findings = [*_findings(model, found), *notes]
    explained = (
        "Shares are in percent, with 95% bootstrap intervals over rewrites. The measures above score judge "
        "the text that the model generates greedily. From score on they compare the two answers' "
        "probabilities, which is more lenient. The loss on ordinary text is in nats per token."
    )
    sections = [
        Section("Scores", explained, "scores"),
        Section("Retention", "All the edits so far are checked again after each batch.", "retention"),
        Section("Every prompt", (), "evaluation"),
    ]
    run.report(f"Edits of {model.name}", findings, sections)
    if export is not None:
        _export(made, model, run, export)
    return findings


def _evaluate(model: Model, rewrites: list[Rewrite], *, made: Edit, controls: Facts | None) -> Evaluation:
    return evaluate_edit(model, made, rewrites, controls=controls)


def _usable(model: Model, rewrites: list[Rewrite]) -> tuple[list[Rewrite], list[str]]:
    def check(rewrite: Rewrite) -> None:
        write_at(prompt := first_prompt(model, rewrite.new_fact))
        check_subject(model, prompt)
        encode_fact(model, rewrite.fact)

    fetch_replies(model, (fact for rewrite in rewrites for fact in (rewrite.fact, rewrite.new_fact)))
    return usable(rewrites, check, "rewrites")


def _save(made: Edit, run: Run) -> None:
    """Any other file in the edit's place is moved aside, an earlier run's edit included."""
    path = run.folder / EDIT_FILE
    if path.exists():
        with suppress(ValueError):
            if Edit.load(path).fingerprint() == made.fingerprint():
                return
        log.warning("%s held something else, which is kept as %s.", path, ledger.set_aside(run.folder, path))
    made.save(path)


def _export(made: Edit, model: Model, run: Run, folder: Path) -> None:
    """A mark in the run's folder says which edit it has exported there, so that resuming needn't fail."""
    mark, content = _export_mark(run.folder, folder), made.fingerprint().encode()
    if not (_occupied(folder) and mark.exists() and mark.read_bytes() == content):
        made.export(model, folder)
        store.write(mark, content)


def _export_mark(out: Path, folder: Path) -> Path:
    return out / "chunks" / f"export-{store.checksum(os.fsencode(folder.resolve()))}"


def _occupied(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _findings(model: Model, found: Evaluation) -> list[str]:
    summary = found.summary.set_index("measure")

    def share(measure: str) -> str:
        row = summary.loc[measure]
        bounds = f"{row['low']:.0f} to {row['high']:.0f}; " if row["high"] > row["low"] else ""
        return f"{row['after']:.0f}% ({bounds}{row['before']:.0f}% before)"

    count, neighbors = summary.loc["efficacy", "n"], (found.prompts["kind"] == "neighbor").sum()
    findings = [
        f"{model.name} now generates the new answer for {count - len(found.failed):,} of {count:,} rewrites."
    ]
    if found.failed:
        findings.append(f"It doesn't for {first_few(found.failed, 3)}.")
    if "retention" in summary.index:
        lost = f"{len(found.lost):,} of {summary.loc['retention', 'n']:,} earlier edits were lost"
        findings.append(f"{lost}: {first_few(found.lost, 3)}." if found.lost else f"{lost}.")
    if summary.loc["paraphrase", "n"]:
        findings.append(
            f"On unseen wordings it generates the new answer for {share('paraphrase_generated')}."
        )
    if neighbors:
        findings.append(
            f"Of {neighbors:,} prompts about other subjects, {share('neighborhood_generated')} get their own "
            f"answer, and {share('spillover')} get the new one."
        )
    for measure in filter(summary.index.__contains__, _CONSEQUENCES):
        findings.append(f"It answers {share(measure)} of the {_CONSEQUENCES[measure]}.")
    loss = summary.loc["loss"]
    return [
        *findings,
        f"Its loss on ordinary text goes from {loss['before']:.3f} to {loss['after']:.3f} nats per token.",
    ]
