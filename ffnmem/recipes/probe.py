"""`probe`: everything about one fact, in sentences, tables and figures."""

import base64
import io
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.facts.phrases import is_content, phrases, shape_of
from ffnmem.facts.wording import is_chinese
from ffnmem.interventions.generation import Refusal, says
from ffnmem.interventions.measuring import score
from ffnmem.localise.circuits import Circuit, circuit
from ffnmem.localise.controls import sharing_controls
from ffnmem.localise.sentences import about_peers
from ffnmem.localise.verdict import Verdict
from ffnmem.localise.verifying import verify
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, check_subject, first_prompt
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.recipes import parts
from ffnmem.recipes.parts import Part
from ffnmem.reports.pages import Section, template
from ffnmem.runs import manifest
from ffnmem.runs.notices import held_back
from ffnmem.runs.run import Run

_OPTIONAL = (
    *("trace", "trace_map", "shares", "curves", "peers", "carriers", "mistake", "mistaken_neurons"),
    *("circuit", "circuit_view", "circuit_tests", "nodes", "edges"),
    *("subject_neurons", "heads", "answer_neurons"),
)
_RIVALS, _LONGEST_MISTAKE = 3, 40


@dataclass(frozen=True, repr=False, eq=False)
class Probe:
    """What `probe` found. It prints as a summary, shows in full in a notebook, and saves as a report."""

    fact: Fact
    verdict: Verdict
    findings: list[str]
    parts: list[Part]
    model: dict[str, Any]
    seed: int
    circuit: Circuit | None = None

    @property
    def title(self) -> str:
        return f"{self.fact.prompts[0]} → {self.fact.answer}"

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: table for part in self.parts for name, table in part.tables.items()}

    def __repr__(self) -> str:
        shown = [
            "\n".join([f"{part.title}:", *(f"  {line}" for line in part.printed)])
            for part in self.parts
            if part.printed
        ]
        return "\n\n".join(["\n".join(self.findings), *shown])

    def _repr_html_(self) -> str:
        return template("probe.html").render(probe=self, draw=self._png)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the tables, the figures and the report, and return the path of `report.html`."""
        run = Run(folder)
        run.forget(*_OPTIONAL)  # An earlier probe may have saved results that this one lacks.
        return run.report(self.title, self.findings, self.add_to(run))

    def add_to(self, run: Run, prefix: str = "") -> list[Section]:
        """Save the tables and figures in a run of your own, and return the sections that show them."""
        sections = []
        for part in self.parts:
            for name, table in part.tables.items():
                run.save(prefix + name, table, model=self.model, seed=self.seed)
            for name, (draw, first, *more) in part.figures.items():
                run.figure(prefix + name, draw, prefix + first, *(part.tables[table] for table in more))
            for name, block in part.blocks.items():
                run.html(prefix + name, block)
            shown = [*part.figures, *part.blocks]
            sections.append(Section(part.title, part.text, [prefix + name for name in shown]))
        text = "These hold the measurements behind the sections above."
        return [*sections, Section("Tables", text, [prefix + name for name in self.tables])]

    def _png(self, draw: Any, *tables: str) -> str:
        figure, buffer = draw(*(self.tables[name] for name in tables)).get_figure(root=True), io.BytesIO()
        figure.savefig(buffer, format="png", dpi=100)
        plt.close(figure)
        return base64.b64encode(buffer.getvalue()).decode()


@isolated
def probe(
    model: Model,
    fact: Fact,
    *,
    corpus: Corpus | None = None,
    seed: int = 0,
    controls: Facts | None = None,
    own_answer: bool = False,
) -> Probe:
    """Say whether a fact is stored in the FFN weights, find its circuit, and describe its neurons.

    The verdict and the circuit use all the fact's wordings, and the other parts its first usable one.
    `controls` are as for `verify`, and are also the bank of facts that labels the neurons. `corpus` is the
    text in which their triggers are sought. `own_answer` says that the answer is merely the model's own.
    """
    if not isinstance(fact, Fact):
        raise ValueError(f"probe takes one Fact, not a {type(fact).__name__}. For many facts, use study.")
    with _each_warning_once(), progress("Probing", None), sharing_controls():
        prompt = _checked_prompt(model, fact)
        alone = replace(prompt.alone, against=None)
        controls = None if controls is None else as_facts(controls)
        verdict = verify(model, fact, seed=seed, controls=controls, baselines=False)
        known, routed = (verdict.answers.set_index("question").loc[name] for name in ("known", "routed"))
        followed = known["answer"] == "yes" and not math.isnan(routed["value"])
        route = circuit(model, fact, controls=controls, seed=seed) if followed else None
        found = [
            parts.verdict_part(verdict),
            *parts.circuit_parts(model, alone, verdict, route, corpus, controls),
        ]
        said = says(model, alone)
        gives = any(answer.casefold() in said.casefold() for answer in (fact.answer, *fact.aliases))
        if rival := fact.against or (not gives and _is_rival(said, fact) and said):
            with suppress(ValueError):  # The model's text may not fit the prompt as an answer.
                found.insert(1, parts.mistake_part(model, alone, rival))
        top = parts.neurons_part(model, prompt.alone)
        found += [top, parts.ablation_part(model, alone, top.tables["neurons"], seed)]
        if prompt.subject:
            found.append(parts.trace_part(model, alone, len(prompt), seed))
        found.append(parts.lens_part(model, alone, list(verdict.peers["answer"].unique()[:_RIVALS])))
    row = verdict.known.iloc[0]
    findings = [verdict.sentences[0], _what_it_says(model, row, said, gives, own_answer)]
    findings += about_peers(verdict.peers) if row["likely"] else []
    return Probe(fact, verdict, findings, found, manifest.describe_model(model), seed, route)


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every part encodes the same prompts, and would repeat the same warnings about them."""
    with held_back() as notices:
        yield
    for message in notices.values():
        logging.getLogger("ffnmem").warning(message)


def _checked_prompt(model: Model, fact: Fact) -> Prompt:
    prompt = first_prompt(model, fact)
    if fact.subject is not None:
        prompt.positions("subject")  # refuses a subject that the prompt doesn't name
        check_subject(model, prompt)
    if not score(model, prompt.alone)["prob"].iloc[0]:
        raise ValueError(
            f"{model.name} gives {fact.answer[:40]!r} no probability at all. Is that the answer?"
        )
    return prompt


def _is_rival(said: str, fact: Fact) -> bool:
    """Whether the model gave another answer of the same form, and did not just go on with the sentence."""
    if isinstance(said, Refusal) or len(said) > _LONGEST_MISTAKE or said in fact.prompts[0]:
        return False
    if is_chinese(said):
        return is_content(said)
    found = list(phrases(said, (0, len(said))))
    whole = len(found) == 1 and found[0][1] == len(said)
    return whole and shape_of(said[found[0][0] :]) == shape_of(fact.answer)


def _what_it_says(model: Model, row: pd.Series, said: str, gives: bool, own_answer: bool) -> str:
    text = " ".join(said.removeprefix("(refuses) ").split())
    if isinstance(said, Refusal):
        return (
            f"{model.name} declines to answer “{row['prompt']}”: it says “{text}”. The answer is scored "
            "as the first words of a reply, which the model would not write."
        )
    told = f"To “{row['prompt']}”, {model.name} says “{text}”"
    if own_answer:
        return f"{told}. That may be false: the tests ask only where the model's answer comes from."
    if gives:
        return f"{told}."
    ahead = " It counts as known because it ranks above the other answers that it was compared with."
    return f"{told}, and not “{row['answer']}”." + ahead * bool(row["known"] and row["rank"] > 1)
