"""The table that every intervention returns: the answer before and after."""

from collections.abc import Callable, Sequence

import pandas as pd

from ffnmem.engine.batches import batches
from ffnmem.engine.results import prediction, prompt_table
from ffnmem.engine.variants import Outcome, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


def measure(model: Model, prompts: Sequence[Prompt], changed: Callable[[Prompt], Variant]) -> pd.DataFrame:
    """Run each prompt as it is and as `changed` makes it."""
    outcomes: dict[Prompt, Sequence[Outcome]] = {}
    for batch in batches(model, sorted(prompts, key=len)):
        both = batch.run(
            (v for prompt in batch.prompts for v in (Variant(prompt), changed(prompt))), ranks=True
        )
        outcomes.update(zip(batch.prompts, zip(both[::2], both[1::2], strict=True), strict=True))
    return effect_table(model, prompts, [outcomes[p][0] for p in prompts], [outcomes[p][1] for p in prompts])


def effect_table(
    model: Model, prompts: Sequence[Prompt], before: Sequence[Outcome], after: Sequence[Outcome]
) -> pd.DataFrame:
    moments = {"before": before, "after": after}
    numbers = {
        f"{name}_{when}": [getattr(outcome, name) for outcome in outcomes]
        for name in ("prob", "logprob", "rank")
        for when, outcomes in moments.items()
    }
    words = {
        f"prediction_{when}": [prediction(model, o) for o in outcomes] for when, outcomes in moments.items()
    }
    return prompt_table(prompts, 1, answer=[prompt.fact.answer for prompt in prompts], **numbers, **words)
