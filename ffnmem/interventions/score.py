"""What the unchanged model answers."""

import pandas as pd

from ffnmem.engine.batches import run
from ffnmem.engine.results import prediction, prompt_table
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Facts
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import encode


def score(model: Model, facts: Facts) -> pd.DataFrame:
    """The probability of each prompt's whole answer.

    `rank` is that of the answer's worst token, from 1, and `correct` means rank 1. `prediction` is the top
    token at each answer position; a causal model has seen the answer's earlier tokens by then.
    """
    prompts = encode(model, facts)
    outcomes = run(model, [Variant(prompt) for prompt in prompts], ranks=True)
    return prompt_table(
        prompts,
        answer=[prompt.fact.answer for prompt in prompts],
        prob=[outcome.prob for outcome in outcomes],
        logprob=[outcome.logprob for outcome in outcomes],
        rank=[outcome.rank for outcome in outcomes],
        prediction=[prediction(model, outcome) for outcome in outcomes],
        correct=[outcome.rank == 1 for outcome in outcomes],
    )
