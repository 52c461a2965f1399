"""`study`: the standard pipeline over many facts."""

import os
from functools import partial

import numpy as np

from ffnmem import plot
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.localise.controls import control_facts, sharing_controls
from ffnmem.localise.knowing import knows
from ffnmem.localise.swaps import LEAD_IN_COUNT, led_in
from ffnmem.localise.verifying import verify
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import check_subject, encode_fact, first_prompt
from ffnmem.reports.pages import Section
from ffnmem.runs.run import Run
from ffnmem.splitting import seed_for
from ffnmem.statistics import mean_by_role
from ffnmem.tracing.causal_trace import trace
from ffnmem.validation import check_count, usable

MOST_TRACED = 40


def study(
    model: Model, facts: Facts, run: Run | str | os.PathLike[str], *, k: int | None = None, seed: int = 0
) -> list[str]:
    """Find which facts the model knows, `verify` those, trace a sample, and write the report.

    Returns the report's findings. The same call resumes a run that was stopped.
    """
    if k is not None:
        check_count("k", k)
    run = run if isinstance(run, Run) else Run(run)
    given = list(dict.fromkeys(as_facts(facts)))
    facts, refusals = usable(given, partial(_check, model), "facts")
    table = run.table("known", knows, model, facts)
    chosen = set(table.loc[table["known"] & ~table["copyable"], "fact"])
    known = [fact for fact in facts if fact.id in chosen]
    knowledge = [
        f"{model.name} knows {table['known'].sum():,} of {len(facts):,} facts, and its top answer is right "
        f"for {table['correct'].sum():,}. {len(known):,} are tested: those whose answer can't be copied "
        "from the prompt.",
        *refusals,
    ]
    sections = [Section("What the model knows", knowledge, "known")]
    findings = knowledge
    run.forget("verdict", "trace", "trace_by_role")  # An earlier study may have saved these.
    if known:
        with sharing_controls():
            controls = control_facts(facts, None)
            verdict = run.table(
                "verdict", verify, model, known, k=k, controls=controls, seed=seed, baselines=False
            )
        if verdict.shares["share"].notna().any():
            run.figure("verdict", plot.storage, "verdict.shares", verdict.curves)
        else:
            run.figure("verdict", plot.verdict, "verdict.summary")
        findings = [*verdict.sentences, *knowledge]
        sections.insert(0, Section("Are the facts stored in the FFN weights?", (), "verdict"))
        sections += _traced(model, known, run, seed)
        if lacking := sum(not first_prompt(model, fact).subject for fact in known):
            findings.append(
                f"{lacking:,} of those tested have no subject, or one that their prompt doesn't name, so "
                "they are not traced, and their verdict is unclear."
            )
    run.report(f"Facts in {model.name}", findings, sections)
    return findings


def _check(model: Model, fact: Fact) -> None:
    check_subject(model, first_prompt(model, fact))
    longest = max(encode_fact(model, fact), key=len)
    for number in range(LEAD_IN_COUNT):
        led_in(model, longest, number)  # The verdict may put any of these before a wording.


def _traced(model: Model, facts: list[Fact], run: Run, seed: int) -> list[Section]:
    prompts = [prompt for fact in facts if (prompt := first_prompt(model, fact)).subject]
    drawn = np.sort(np.argsort([seed_for(seed, prompt.fact.id) for prompt in prompts])[:MOST_TRACED])
    if not len(drawn):
        return []
    sample = [prompts[n].alone for n in drawn]
    table = run.table("trace", trace, model, sample, samples=1, by_role=True, seed=seed)
    run.save("trace_by_role", mean_by_role(table))
    run.figure("trace", plot.trace_roles, "trace_by_role")
    text = (
        f"{len(sample)} known facts, each with one draw of noise on its subject. A role's tokens are "
        "restored together."
    )
    return [Section("Causal trace", text, ["trace", "trace_by_role"])]
