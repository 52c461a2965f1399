"""`probe`: everything about one fact, in sentences, tables and figures."""

import base64
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact
from ffnmem.interventions.measuring import score
from ffnmem.localise.verdict import Verdict
from ffnmem.localise.verifying import verify
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import check_subject, first_prompt
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.recipes import parts
from ffnmem.recipes.parts import Part
from ffnmem.reports.pages import Section, template
from ffnmem.runs import manifest
from ffnmem.runs.run import Run


@dataclass(frozen=True, repr=False, eq=False)
class Probe:
    """What `probe` found. It prints as text, shows its figures in a notebook, and saves as a report."""

    fact: Fact
    verdict: Verdict
    findings: list[str]
    parts: list[Part]
    model: dict[str, Any]
    seed: int

    @property
    def title(self) -> str:
        return f"{self.fact.prompts[0]} → {self.fact.answer}"

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: table for part in self.parts for name, table in part.tables.items()}

    def __repr__(self) -> str:
        blocks = ["\n".join(self.findings)]
        for part in self.parts:
            listing = [] if part.listing is None else [part.listing.round(3).to_string(index=False)]
            cards = [] if part.cards is None else [repr(part.cards)]
            blocks.append("\n".join([part.title, "-" * len(part.title), *part.text, *listing, *cards]))
        return "\n\n".join(blocks)

    def _repr_html_(self) -> str:
        return template("probe.html").render(probe=self, draw=self._png)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the tables, the figures and the report, and return the path of `report.html`."""
        run = Run(folder)
        run.forget("trace", "trace_map")  # an earlier probe's, if this fact has no subject
        return run.report(self.title, self.findings, self.add_to(run))

    def add_to(self, run: Run, prefix: str = "") -> list[Section]:
        """Save the tables and figures in a run of your own, and return the sections that show them."""
        sections = []
        for part in self.parts:
            for name, table in part.tables.items():
                run.save(prefix + name, table, model=self.model, seed=self.seed)
            for name, (draw, table) in part.figures.items():
                run.figure(prefix + name, draw, prefix + table)
            if part.cards is not None:
                run.html(f"{prefix}cards", part.cards)
            shown = [*part.figures, *(["cards"] if part.cards else []), *part.tables]
            sections.append(Section(part.title, part.text, [prefix + name for name in shown]))
        return sections

    def _png(self, draw: Any, table: str) -> str:
        figure, buffer = draw(self.tables[table]).get_figure(root=True), io.BytesIO()
        figure.savefig(buffer, format="png", dpi=100)
        plt.close(figure)
        return base64.b64encode(buffer.getvalue()).decode()


@isolated
def probe(model: Model, fact: Fact, *, corpus: Corpus | None = None, seed: int = 0) -> Probe:
    """Find a fact's neurons, test them, trace the fact, and show what the top neurons respond to.

    The verdict uses all the fact's wordings, and the other parts its first usable one. `corpus` is the text
    in which the neurons' triggers are sought, by default the package's own.
    """
    if not isinstance(fact, Fact):
        raise ValueError(f"probe takes one Fact, not a {type(fact).__name__}. For many facts, use study.")
    prompt = first_prompt(model, fact)
    if fact.subject is not None:
        prompt.positions("subject")  # refuses a subject that the prompt doesn't name
        check_subject(model, prompt)
    if not score(model, prompt.alone)["prob"].iloc[0]:
        raise ValueError(
            f"{model.name} gives {fact.answer[:40]!r} no probability at all. Is that the answer?"
        )
    with progress("Probing", None):
        top = parts.neurons_part(model, prompt.alone)
        neurons = top.tables["neurons"]
        memories = parts.memories_part(
            model, prompt.alone, neurons, corpus
        )  # early: the corpus may be broken
        verdict = verify(model, fact, seed=seed)
        found = [parts.verdict_part(verdict), top, parts.ablation_part(model, prompt.alone, neurons, seed)]
        if prompt.subject:
            found.append(parts.trace_part(model, prompt.alone, len(prompt), seed))
    findings = [_answer(model, verdict.known.iloc[0]), verdict.sentences[0]]
    return Probe(fact, verdict, findings, [*found, memories], manifest.describe_model(model), seed)


def _answer(model: Model, row: pd.Series) -> str:
    given = f"{row['answer']} has probability {row['prob']:.3g} and rank {row['rank']}"
    if row["correct"]:
        return f"{model.name} answers “{row['prompt']}” correctly: {given}."
    if row["known"]:
        return f"{model.name} predicts “{row['prediction']}”, but ranks the answer above its rivals: {given}."
    return (
        f"{model.name} does not know this fact: it predicts “{row['prediction']}”, and {given}. "
        "The neurons below support an answer that the model doesn't give."
    )
