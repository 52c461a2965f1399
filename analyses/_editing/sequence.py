"""Many edits, one batch after another."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from _common import Study

import ffnmem
from _editing.inputs import GPT2, MEDIUM, counterfact, one_wording, settings, wikitext
from ffnmem import Edit, Evaluation, Rewrite, interval

STACKED = 200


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


def on_top(model: ffnmem.Model, made: Edit, rewrites: list[Rewrite]) -> dict[str, float]:
    with made.applied(model):
        correct = ffnmem.score(model, [one_wording(rewrite.new_fact) for rewrite in rewrites])["correct"]
    mean, low, high = interval(100 * correct)
    return {"edits": len(rewrites), "mean": mean, "low": low, "high": high}


def stack(model: ffnmem.Model, batches: list[list[Rewrite]], **options: Any) -> pd.DataFrame:
    """Plain stacking: each batch makes up for what reaches its keys, but ignores the earlier keys."""
    made, rows = None, []
    for count, batch in enumerate(batches, 1):
        new, updates = ffnmem.edit(model, batch, method="memit", **options), {}
        for layer, own in new.updates.items() if made else ():
            old = made.updates[layer]
            values = own.values - own.activations @ old.keys @ old.values
            keys = torch.cat([old.keys, own.keys], dim=1)
            updates[layer] = replace(own, keys=keys, values=torch.cat([old.values, values]), activations=None)
        made = replace(new, updates=updates or new.updates)
        if count == 1 or count % 4 == 0 or count == len(batches):
            rows.append(on_top(model, made, [rewrite for own in batches[:count] for rewrite in own]))
    return pd.DataFrame(rows)


def plain_stacking(study: Study) -> dict[str, Any]:
    rewrites, size = counterfact(study)[:STACKED], study.pick(25, quick=2)
    batches = [rewrites[start : start + size] for start in range(0, len(rewrites), size)]
    return {
        "stacking": study.run.table("stacking", stack, study.model(MEDIUM), batches, **wikitext(study)[0])
    }


def one_at_a_time(study: Study) -> dict[str, Any]:
    """`edit(..., after=)` with nothing but its defaults, so with ROME and text that the model samples."""
    model, rewrites = study.model(GPT2), counterfact(study)[: study.pick(50, quick=2)]
    made, _ = ffnmem.edit_in_batches(
        model, rewrites, study.run, batch_size=1, method="rome", **settings(study)
    )
    return {"fifty": study.run.table("fifty", evaluated, model, [made], rewrites, wikitext(study)[1]).summary}
