"""Carry neurons' activations from one prompt into another."""

from dataclasses import replace

import pandas as pd
from jaxtyping import Float, Int
from numpy import ndarray
from torch import Tensor

from ffnmem.engine.batches import batches
from ffnmem.engine.neurons import Neurons, change_neurons, pairs_by_fact
from ffnmem.engine.reading import read_site
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.interventions.effects import measure
from ffnmem.model.alignment import matching
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import At, Prompt, encode, encode_fact


def patch(model: Model, fact: Facts, source: Fact, neurons: Neurons, *, at: At = "answer") -> pd.DataFrame:
    """Give the neurons the activations that they have in `source`, and measure both facts' answers.

    `source_prob_before` and `source_prob_after` are for the source's answer, in the wording of `fact`.
    Each wording takes from the source's wording of the same number, or failing that from its first.
    Prompts of unequal length are aligned by role: subject to subject, answer to answer.
    """
    if not isinstance(source, Fact):
        raise ValueError(f"source must be one Fact, not a {type(source).__name__}.")
    facts = as_facts(fact)
    prompts = encode(model, facts)
    # The id stays, so that the source's answer is measured under the same neurons.
    crossed = [p for f in facts for p in encode_fact(model, replace(f, answer=source.answer, id=str(f.id)))]
    pairs = pairs_by_fact(model, facts, neurons)
    donors = {
        prompt.wording: (prompt, activations)
        for batch in batches(model, encode(model, source))
        for prompt, activations in zip(batch.prompts, read_site(batch, "all"), strict=True)
    }

    def changed(prompt: Prompt) -> Variant:
        donor, activations = donors.get(prompt.wording) or donors[min(donors)]
        return patched(prompt, donor, activations, pairs[prompt.fact.id], at)

    both = measure(model, prompts + crossed, changed)
    own, other = both[: len(prompts)], both[len(prompts) :].reset_index(drop=True)
    return own.assign(source_prob_before=other["prob_before"], source_prob_after=other["prob_after"])


def patched(
    prompt: Prompt,
    donor: Prompt,
    activations: Float[Tensor, "layer position neuron"],
    pairs: Int[ndarray, "neuron 2"],
    at: At,
) -> Variant:
    """The prompt with the donor's `activations` in the given neurons."""
    shift = activations[:, matching(prompt, donor, at)]
    return Variant(prompt, change_neurons(pairs, prompt.positions(at), shift=shift))
