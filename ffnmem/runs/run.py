"""`Run`: a folder in which tables are computed resumably, and reported."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, Self

import ffnmem
from ffnmem.reports.pages import Section, paragraphs
from ffnmem.runs import chunks, layout, ledger, manifest, source, store, tables
from ffnmem.runs.installation import version_of, versions
from ffnmem.runs.job import Job, make_job
from ffnmem.runs.keys import UNHASHABLE, digest
from ffnmem.runs.report import write_pages
from ffnmem.validation import check_count

log = logging.getLogger(__name__)


class Run:
    """A folder of results that survives being killed, and knows where each result came from.

    `workers=N` computes on N local processes and `scheduler=ADDRESS` on a dask.distributed cluster. They are
    started or joined at first need, and let go by `close()`, at the end of a `with` block, or at exit.
    `security` is the `distributed.Security` with which to join the scheduler.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        workers: int | None = None,
        scheduler: str | None = None,
        security: Any = None,
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._executor = _executor(workers, scheduler, security)
        self._obsolete: set[Path] = set()
        # A folder that can't be used is refused before any work, and one that can is marked as a run's.
        ledger.check_own(self.folder)
        with manifest.editing(self.folder) as listed:
            # What earlier runs left in the report, and this one hasn't made again.
            self._inherited = manifest.entries(listed)
            self._earlier_models = {
                name: result["model"].get("fingerprint")
                for name, result in listed["results"].items()
                if "model" in result
            }

    def table(self, name: str, verb: Callable[..., Any], model: Any, *inputs: Any, **options: Any) -> Any:
        """Return `verb(model, *inputs, **options)`, computed in saved chunks, and save the result as `name`.

        `verb` is a function of a model that returns tables, such as `verify`. Saved chunks are reused only if
        the model, the arguments, the software's versions, and the code and data that the verb refers to are
        all unchanged. `ffnmem.splitting` says how a verb's input is split into chunks.
        """
        layout.check_name(name)
        if not hasattr(model, "fingerprint"):
            raise ValueError(f"Expected a model from load_model, not {type(model).__name__}.")
        job = make_job(verb, model, inputs, options)
        about, arguments = manifest.describe_model(model), job.identity()
        key = self._key(job, about)
        if key.startswith(UNHASHABLE):
            log.warning("%s: the verb or an argument holds what can't be pickled, so it can't resume.", name)
        count, data_hash = job.size(), digest(arguments.pop(job.over))
        folder = self.folder / "chunks" / key
        with store.locked(folder):
            finished = chunks.complete(job, model, folder, self._executor, name)
            result = job.merge(model, map(store.unpack, finished.paths))
        if job.splitting.stream:
            count, data_hash = finished.count, finished.stream_hash
        provenance = {
            "verb": getattr(job.verb, "__name__", type(job.verb).__name__),
            "model": about,
            "data": {"argument": job.over, "count": count, "hash": data_hash},
            "options": _described(arguments),
            "ffnmem": ffnmem.__version__,
            "versions": versions(),
            "chunks": f"chunks/{key}",
        }
        if finished.devices:
            about["device"] = ", ".join(sorted(finished.devices))
        self._publish(name, result, provenance | {"summary": False})
        return result

    def save(self, name: str, table: Any, *, summary: bool = False, model: Any = None, **options: Any) -> Any:
        """Save and return a table that was computed elsewhere, with the model and options it came from.

        A `summary` is a small table, fit to publish: it goes to `summaries/`, and the README prints it.
        """
        if not tables.tables_of(name, table):
            raise ValueError(f"{name!r} holds no table. Save numbers as pandas.Series({{name: number}}).")
        provenance = {} if model is None else {"model": manifest.describe_model(model)}
        self._publish(name, table, provenance | {"options": _described(options), "summary": summary})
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
                figures.save(self.folder, listed, name, figure)
                listed["figures"][name] = {}
        self._inherited.discard(("figures", name))

    def html(self, name: str, block: Any) -> None:
        """Add HTML, or an object with `_repr_html_`, to the page. Its texts must be escaped already."""
        if not isinstance(block, str) and not hasattr(block, "_repr_html_"):
            raise ValueError(f"Expected HTML, or an object that a notebook shows, not {block!r:.80}.")
        content = (block if isinstance(block, str) else block._repr_html_()).encode()
        with manifest.editing(self.folder) as listed:
            path = layout.block_path(self.folder, name)
            listed["blocks"][name] = {"hash": ledger.write(self.folder, listed, path, content)}
        self._inherited.discard(("blocks", name))

    def forget(self, *names: str) -> None:
        """Take the tables, figures and blocks of these names out of the report. Their files stay."""
        with manifest.editing(self.folder) as listed:
            manifest.unlist(listed, set(product(("results", "figures", "blocks"), names)))

    def start_afresh(self) -> None:
        """Empty the report, but keep the saved chunks.

        The next call of `report()` deletes the files that earlier runs wrote and that the new report doesn't
        show.
        """
        with manifest.editing(self.folder) as listed:
            self._obsolete.update(
                layout.listed_paths(self.folder, listed), ledger.written(self.folder, listed)
            )
            manifest.unlist(listed, manifest.entries(listed))
        self._inherited = set()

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
        given: dict[str, Any] = {} if title is None else {"title": title}
        if findings is not None:
            given["findings"] = paragraphs(findings)
        if sections is not None:
            given["sections"] = [_described_section(section) for section in sections]
        with manifest.editing(self.folder) as listed:
            listed["report"] |= given
            if any("table" in entry for entry in listed["figures"].values()):
                from ffnmem.runs import figures

                figures.refresh(self.folder, listed)
            listed["environment"] = listed["environment"] or manifest.environment()
            page = write_pages(self.folder, listed)
            for path in self._obsolete.difference(layout.listed_paths(self.folder, listed)):
                ledger.remove(self.folder, listed, path)
        self._obsolete = set()
        self._inherited -= {("report", part) for part in given}
        return page

    def close(self) -> None:
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _key(self, job: Job, about: dict[str, Any]) -> str:
        arguments = job.identity()
        # A string argument may name a folder, whose contents then belong in the key. Folders that contain the
        # run's own folder are left out, because the run keeps changing them.
        words = [
            Path(value) for value in arguments.values() if isinstance(value, str) and value[:1].isalnum()
        ]
        folders = [word for word in words if not self.folder.is_relative_to(word.absolute())]
        software = [source.running(), versions(), list(map(version_of, versions()))]
        model = [about[part] for part in ("name", "fingerprint", "dtype")]
        return digest([software, model, job.verb, arguments, folders])

    def _publish(self, name: str, result: Any, provenance: dict[str, Any]) -> None:
        with manifest.editing(self.folder) as listed:
            tables.publish(self.folder, listed, name, result, provenance)
            another = "model" in provenance and self._is_another(provenance["model"]["fingerprint"], name)
            self._inherited.discard(("results", name))
            if another and self._inherited:
                log.warning("The report in %s was of another model, so it starts anew.", self.folder)
                manifest.unlist(listed, self._inherited)
                self._inherited = set()

    def _is_another(self, fingerprint: str, name: str) -> bool:
        """Whether saving the result `name`, from the model with this fingerprint, makes the old report stale.

        That is so if the report still shows a model's results from an earlier run, and this model differs
        from the one that computed `name` then. If `name` is new, the model must differ from all the earlier
        ones.
        """
        earlier = self._earlier_models
        known = [earlier[name]] if name in earlier else earlier.values()
        return fingerprint not in known and any(("results", title) in self._inherited for title in earlier)


def _described(options: dict[str, Any]) -> dict[str, Any]:
    return {name: manifest.describe(value, name) for name, value in options.items()}


def _described_section(section: Section) -> dict[str, Any]:
    if not isinstance(section, Section):
        raise ValueError(f"Expected Section(title, text, show), not {section!r:.80}.")
    return asdict(section)


def _executor(workers: int | None, scheduler: str | None, security: Any) -> chunks.Executor:
    if security is not None and scheduler is None:
        raise ValueError("security= goes with scheduler=. Local workers get a certificate of their own.")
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
    return Cluster(workers, scheduler, security)
