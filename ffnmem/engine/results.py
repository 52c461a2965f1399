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
