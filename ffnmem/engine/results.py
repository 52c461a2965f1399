"""The tidy tables that verbs return."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ffnmem.engine.variants import Outcome
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


def prompt_table(prompts: Sequence[Prompt], rows: Sequence[int] | int = 1, **columns: Any) -> pd.DataFrame:
    """A table keyed by `fact` and `prompt`, with the given number of rows for each prompt."""
    keys = pd.DataFrame({"fact": [str(p.fact.id) for p in prompts], "prompt": [p.text for p in prompts]})
    return keys.take(np.repeat(np.arange(len(prompts)), rows)).reset_index(drop=True).assign(**columns)


def prediction(model: Model, outcome: Outcome) -> str:
    text = model.vocabulary.text(outcome.prediction)
    return text.strip() or text


def answer_columns(
    model: Model, prompts: Sequence[Prompt], outcomes: Sequence[Outcome]
) -> dict[str, list[Any]]:
    """The standard columns that describe each prompt's outcome. `margin` needs a rival answer."""
    columns = {name: [getattr(outcome, name) for outcome in outcomes] for name in ("prob", "logprob", "rank")}
    columns["prediction"] = [prediction(model, outcome) for outcome in outcomes]
    if any(prompt.contested for prompt in prompts):
        columns["margin"] = [np.nan if outcome.margin is None else outcome.margin for outcome in outcomes]
    return columns


def effect_table(
    model: Model, prompts: Sequence[Prompt], before: Sequence[Outcome], after: Sequence[Outcome], **more: Any
) -> pd.DataFrame:
    """The one before-and-after table. The columns in `more` come right after `fact` and `prompt`."""
    moments = {
        "before": answer_columns(model, prompts, before),
        "after": answer_columns(model, prompts, after),
    }
    columns = {f"{name}_{when}": own[name] for name in moments["before"] for when, own in moments.items()}
    return prompt_table(prompts, 1, **more, answer=[prompt.fact.answer for prompt in prompts], **columns)
