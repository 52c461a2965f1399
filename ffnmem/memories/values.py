"""What a value says: the tokens that it promotes and suppresses."""

from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy import ndarray

from ffnmem.engine.batches import batches
from ffnmem.engine.unembedding import Readout, masked_text
from ffnmem.engine.variants import Change, Variant
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Facts
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.splitting import splits
from ffnmem.units import Neurons, Pairs, as_neurons, unit_columns
from ffnmem.validation import check_choice, check_count, check_result

_DIRECTIONS = {"promoted": ["promoted"], "suppressed": ["suppressed"], "both": ["promoted", "suppressed"]}
_CHECKED_AT_A_TIME = 128


@splits(whole=True)
@isolated
def project_values(
    model: Model,
    neurons: Neurons | None = None,
    *,
    top_k: int = 10,
    direction: Literal["promoted", "suppressed", "both"] = "promoted",
    facts: Facts | None = None,
    corpus: Corpus | None = None,
) -> pd.DataFrame:
    """The `top_k` tokens that each neuron's value promotes or suppresses; None stands for every neuron.

    `logit` is the token's logit, above the vocabulary's mean, when the value alone is read through the final
    norm without its bias (Geva et al. 2022). A masked model's head is read in context: at the answers of
    `facts`, or else at masked tokens of `corpus`. A negative activation swaps the two directions.

    `facts` also checks the reading: `rise` is the mean change of the token's log-probability at their
    answers when the neuron's activation there is raised by 1.
    """
    check_count("top_k", top_k)
    check_choice("direction", direction, _DIRECTIONS)
    pairs, directions = as_neurons(model, neurons).pairs, _DIRECTIONS[direction]
    top_k = min(top_k, len(model.vocabulary.tokenizer))
    check_result(len(pairs) * len(directions) * top_k)
    prompts = [] if facts is None else encode(model, facts)
    readout = Readout(model, (prompts or masked_text(model, corpus)) if model.masked else ())

    shape = len(pairs), len(directions), top_k
    logits, ids = np.zeros(shape), np.zeros(shape, dtype=np.int64)
    rows, layers = np.argsort(pairs[:, 0], kind="stable"), np.unique(pairs[:, 0]).tolist()
    with progress("Reading values", len(pairs)) as advance:
        for block in readout.logits((n, model.values(n, pairs[pairs[:, 0] == n, 1])) for n in layers):
            own, rows = rows[: len(block)], rows[len(block) :]
            for place, name in enumerate(directions):
                found = block.topk(top_k, largest=name == "promoted")
                logits[own, place], ids[own, place] = found.values.cpu(), found.indices.cpu()
            advance(len(own))

    distinct, index = np.unique(ids.ravel(), return_inverse=True)
    labels = pd.array([model.vocabulary.text([token]) for token in distinct.tolist()], dtype="str")
    neuron, side, rank = np.indices(shape).reshape(3, -1)
    table = pd.DataFrame(
        {
            **unit_columns(model, "neuron", pairs[neuron]),
            "rank": rank + 1,
            "token": labels.take(index),
            "logit": logits.ravel(),
            "direction": pd.array(directions, dtype="str").take(side),
            "token_id": ids.ravel(),
        }
    )
    if prompts:
        table["rise"] = measure_rise(
            model, prompts, pairs, ids.reshape(len(pairs), len(directions) * top_k)
        ).ravel()
    return table


def measure_rise(
    model: Model, prompts: list[Prompt], pairs: Pairs, ids: Int[ndarray, "neuron token"]
) -> Float[ndarray, "neuron token"]:
    """The mean change of each token's log-probability at the answers when its neuron is raised by 1 there."""
    total, one = np.zeros(ids.shape), torch.tensor(1.0)
    for batch in batches(model, prompts, "Raising neurons"):
        batch.keep_trunk()
        for prompt in batch.prompts:
            for first in range(0, len(pairs), _CHECKED_AT_A_TIME):
                part = slice(first, first + _CHECKED_AT_A_TIME)
                changes = [
                    Change("neurons", i, prompt.answer, [n], shift=one) for i, n in pairs[part].tolist()
                ]
                variants = [Variant(prompt), *(Variant(prompt, [change]) for change in changes)]
                outcomes = batch.run(variants, distribution=True)
                means = torch.stack([o.log_probs.mean(0) for o in outcomes if o.log_probs is not None])
                total[part] += np.take_along_axis((means[1:] - means[0]).cpu().numpy(), ids[part], axis=1)
    return total / len(prompts)
