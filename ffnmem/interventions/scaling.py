"""Switch neurons off, or turn them up."""

import math
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Literal

import pandas as pd
from torch import Tensor

from ffnmem.engine.neurons import Neurons, change_neurons, pairs_by_fact
from ffnmem.engine.reading import mean_activations, ordinary_text
from ffnmem.engine.variants import Variant
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Facts
from ffnmem.interventions.effects import measure
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import At, Prompt, encode
from ffnmem.validation import check_choice


def ablate(
    model: Model,
    facts: Facts,
    neurons: Neurons,
    *,
    at: At = "all",
    baseline: Literal["zero", "mean"] = "zero",
    corpus: Corpus | None = None,
) -> pd.DataFrame:
    """Set the neurons to zero, or to their mean on `corpus`, and measure the answer before and after.

    `corpus` defaults to the package's own text in the prompt's language.
    """
    check_choice("baseline", baseline, ("zero", "mean"))

    @cache
    def means(texts: tuple[str, ...]) -> Tensor:
        return mean_activations(model, texts if corpus is None else corpus)

    def shift(prompt: Prompt) -> Tensor | None:
        return None if baseline == "zero" else means(tuple(ordinary_text(prompt)) if corpus is None else ())

    return _scale(model, facts, neurons, at, 0.0, shift)


def amplify(
    model: Model, facts: Facts, neurons: Neurons, *, at: At = "all", factor: float = 2.0
) -> pd.DataFrame:
    """Multiply the neurons' activations by `factor`, and measure the answer before and after."""
    if not isinstance(factor, Real) or not math.isfinite(factor):
        raise ValueError(f"factor must be a finite number, not {factor!r}.")
    return _scale(model, facts, neurons, at, factor, lambda prompt: None)


def _scale(
    model: Model,
    facts: Facts,
    neurons: Neurons,
    at: At,
    factor: float,
    shift: Callable[[Prompt], Tensor | None],
) -> pd.DataFrame:
    prompts = encode(model, facts)
    pairs = pairs_by_fact(model, (prompt.fact for prompt in prompts), neurons)
    positions = {prompt: prompt.positions(at) for prompt in prompts}

    def changed(prompt: Prompt) -> Variant:
        own = pairs[prompt.fact.id]
        return Variant(prompt, change_neurons(own, positions[prompt], scale=factor, shift=shift(prompt)))

    return measure(model, prompts, changed)
