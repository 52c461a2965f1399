"""`Run`: a folder in which tables are computed resumably, and reported."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import ffnmem
from ffnmem.reports.pages import Section, paragraphs
from ffnmem.runs import chunks, manifest, store, tables
from ffnmem.runs.job import make_job
from ffnmem.runs.keys import code_digest, digest
from ffnmem.runs.report import block_path, check_own, write_pages
from ffnmem.validation import check_count


class Run:
    """A folder of results that survives being killed, and knows where each result came from.

    `workers=N` computes on N local processes and `scheduler=ADDRESS` on a dask.distributed cluster. They are
    started or joined at first need, and let go by `close()`, at the end of a `with` block, or at exit.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, workers: int | None = None, scheduler: str | None = None
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._executor = _executor(workers, scheduler)
        check_own(self.folder)
        with manifest.editing(self.folder):
            # A folder that can't be used is refused before any work, and one that can is marked as a run's.
            (self.folder / "chunks").mkdir(exist_ok=True)

    def table(self, name: str, verb: Callable[..., Any], model: Any, *inputs: Any, **options: Any) -> Any:
        """Return `verb(model, *inputs, **options)`, computed in saved chunks, and save it as `name`.

        Chunks are reused only while the verb, the weights, the input, the options and ffnmem's code are
        the same. `ffnmem.splitting` says how a verb is split.
        """
        store.check_name(name)
        if not hasattr(model, "fingerprint"):
            raise ValueError(f"Expected a model from load_model, not {type(model).__name__}.")
        job = make_job(verb, model, inputs, options)
        about, arguments = manifest.describe_model(model), job.identity()
        data_hash = digest(arguments.pop(job.over))
        key = digest([code_digest(), job.verb, about["fingerprint"], about["dtype"], data_hash, arguments])
        folder = self.folder / "chunks" / key
        with store.locked(folder):
            finished = chunks.complete(job, model, folder, self._executor, name)
            result = job.merge(model, map(store.unpack, finished.paths))
        if job.splitting.stream:
            data_hash = finished.stream_hash
        provenance = {
            "verb": getattr(job.verb, "__name__", type(job.verb).__name__),
            "model": about,
            "data": {"argument": job.over, "count": finished.count, "hash": data_hash},
            "options": _described(arguments),
            "ffnmem": ffnmem.__version__,
            "chunks": f"chunks/{key}",
        }
        if finished.devices:
            about["device"] = ", ".join(sorted(finished.devices))
        tables.publish(self.folder, name, result, provenance, summary=False)
        return result

    def save(self, name: str, table: Any, *, summary: bool = False, model: Any = None, **options: Any) -> Any:
        """Save and return a table that was computed elsewhere, with the model and options it came from.

        A `summary` is a small table, fit to publish: it goes to `summaries/`, and the README prints it.
        """
        if not tables.tables_of(name, table):
            raise ValueError(f"{name!r} holds no table. Save numbers as pandas.Series({{name: number}}).")
        provenance = {} if model is None else {"model": manifest.describe_model(model)}
        tables.publish(
            self.folder, name, table, provenance | {"options": _described(options)}, summary=summary
        )
        return table

    def figure(self, name: str, figure: Any, *data: Any, **options: Any) -> None:
        """Save a matplotlib `Figure` or `Axes` as PNG and PDF, and close it.

        Given a function, as in `run.figure(name, ffnmem.plot.f, table, **options)`, save what it draws.
        `table` may be a saved table's name. `ffnmem report` redraws such figures of `ffnmem.plot`.
        """
        from ffnmem.runs import figures  # Matplotlib is slow to import, and tables don't need it.

        with manifest.editing(self.folder) as listed:
            if callable(figure):
                arguments = dict(enumerate(data)) | options
                listed["figures"][name] = figures.draw_and_record(
                    self.folder, listed, name, figure, arguments
                )
            else:
                figures.save(self.folder, name, figure)
                listed["figures"][name] = {}

    def html(self, name: str, block: Any) -> None:
        """Add HTML, or an object with `_repr_html_`, to the page. Its texts must be escaped already."""
        if not isinstance(block, str) and not hasattr(block, "_repr_html_"):
            raise ValueError(f"Expected HTML, or an object that a notebook shows, not {block!r:.80}.")
        content = (block if isinstance(block, str) else block._repr_html_()).encode()
        with manifest.editing(self.folder) as listed:
            store.write(block_path(self.folder, name), content)
            listed["blocks"][name] = {"hash": digest(content)}

    def forget(self, *names: str) -> None:
        """Take the tables, figures and blocks of these names out of the report. Their files stay."""
        with manifest.editing(self.folder) as listed:
            for name in names:
                for kind in ("results", "figures", "blocks"):
                    listed[kind].pop(name, None)
            for section in listed["report"].get("sections", []):
                section["show"] = [name for name in section["show"] if name not in names]

    def report(
        self,
        title: str | None = None,
        findings: str | Iterable[str] | None = None,
        sections: Iterable[Section] | None = None,
    ) -> Path:
        """Write `README.md` and `report.html`, and return the latter's path.

        `findings` are opening paragraphs of plain text. Whatever no section shows comes after the sections.
        An argument that is left out keeps its last value.
        """
        with manifest.editing(self.folder) as listed:
            if title is not None:
                listed["report"]["title"] = title
            if findings is not None:
                listed["report"]["findings"] = paragraphs(findings)
            if sections is not None:
                listed["report"]["sections"] = [_described_section(section) for section in sections]
            if any("table" in entry for entry in listed["figures"].values()):
                from ffnmem.runs import figures

                figures.refresh(self.folder, listed)
            listed["environment"] = listed["environment"] or manifest.environment()
            return write_pages(self.folder, listed)

    def close(self) -> None:
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _described(options: dict[str, Any]) -> dict[str, Any]:
    return {name: manifest.describe(value, name) for name, value in options.items()}


def _described_section(section: Section) -> dict[str, Any]:
    if not isinstance(section, Section):
        raise ValueError(f"Expected Section(title, text, show), not {section!r:.80}.")
    return asdict(section)


def _executor(workers: int | None, scheduler: str | None) -> chunks.Executor:
    if workers is None and scheduler is None:
        return chunks.InProcess()
    if workers is not None:
        check_count("workers", workers)
        if scheduler is not None:
            raise ValueError("Give workers= for a local cluster or scheduler= for an existing one, not both.")
    try:
        from ffnmem.runs.cluster import Cluster
    except ModuleNotFoundError as error:
        raise ValueError("Workers need dask.distributed: pip install 'ffnmem[cluster]'.") from error
    return Cluster(workers, scheduler)
