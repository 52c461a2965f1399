"""Many edits, one batch after another."""

from typing import Any

from _common import Study

import ffnmem
from _editing.inputs import MEDIUM, counterfact, wikitext
from ffnmem import Edit, Evaluation, Rewrite, interval


def evaluated(model: ffnmem.Model, made: list[Edit], rewrites: list[Rewrite], text: list[str]) -> Evaluation:
    return ffnmem.evaluate_edit(model, made[0], rewrites, corpus=text, generate=0)


def change_of(found: Evaluation, column: str) -> tuple[float, float, float]:
    """How many points the neighbours' `column` rises, with its interval over rewrites."""
    rows = found.prompts[found.prompts["kind"] == "neighbor"]
    change = rows[f"{column}_after"].astype(float) - rows[f"{column}_before"]
    return interval(100 * change.groupby(rows["fact"]).mean())


def five_hundred(study: Study) -> dict[str, Any]:
    model, rewrites, (options, held_out) = study.model(MEDIUM), counterfact(study), wikitext(study)
    size = study.pick(25, quick=2)
    made, curve = ffnmem.edit_in_batches(
        model, rewrites, study.run, batch_size=size, on_batch=print, **options
    )
    found = study.run.table("counterfact", evaluated, model, [made], rewrites, held_out)
    return {
        "curve": curve,
        "many": found.summary,
        "neighborhood_change": change_of(found, "success"),
        "layers": made.layers,
        "batch_size": size,
    }
