"""Hide the subject from a model: by noise on its embeddings, or by putting another subject in its place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np
import torch

from ffnmem.facts.fact import Fact
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode_fact
from ffnmem.splitting import seed_for
from ffnmem.validation import as_list, check_count, check_repeats

Subjects = str | Fact | Sequence[str | Fact]
Swap = Subjects | Mapping[str, Subjects]
Corrupt = Callable[[Prompt], list[Prompt]]


def corruption(
    model: Model, prompts: Sequence[Prompt], *, samples: int, noise: float, swap: Swap | None, seed: int
) -> Corrupt:
    """The function that gives a prompt's corrupted copies. Every prompt is checked before any is run."""
    check_repeats("samples", samples)
    check_count("seed", seed, minimum=0)
    if not isinstance(noise, Real) or not 0 < noise < math.inf:
        raise ValueError(f"noise must be a positive number of standard deviations, not {noise!r}.")
    for prompt in prompts:
        if prompt.fact.subject is None:
            raise ValueError(f"Tracing needs a subject, and {prompt.text!r} has none. Give it subject=.")
        prompt.positions("subject")
    if swap is None:
        model.require("noise", "Tracing with noise")
        return partial(_noisy, model, samples, noise, seed)
    swap = swap if isinstance(swap, Mapping) else _subjects(swap)
    return {prompt: _swapped(model, prompt, swap) for prompt in prompts}.__getitem__


def _noisy(model: Model, samples: int, noise: float, seed: int, prompt: Prompt) -> list[Prompt]:
    """The unit of `noise` is the standard deviation of this subject's own embeddings."""
    subject = list(prompt.subject)
    embeddings = model.embeddings([prompt.ids[position] for position in subject])
    generator = np.random.default_rng(seed_for(seed, prompt.fact.id, prompt.text))
    draws = np.zeros((samples, len(prompt), embeddings.shape[1]), dtype=np.float32)
    draws[:, subject] = generator.standard_normal((samples, *embeddings.shape))
    scaled = torch.from_numpy(draws).to(model.device) * (noise * embeddings.std())
    return [replace(prompt, noise=sample) for sample in scaled]


def _swapped(model: Model, prompt: Prompt, swap: Swap) -> list[Prompt]:
    """The prompt with each other subject, except those that tokenise like the fact's own."""
    if isinstance(swap, Mapping):
        if prompt.fact.id not in swap:
            raise ValueError(f"swap has no subject for the fact {prompt.fact.id!r}.")
        swap = swap[prompt.fact.id]
    alone = prompt.alone
    others = [p for subject in _subjects(swap) for p in encode_fact(model, alone.with_subject(subject))]
    others = [other for other in others if other.ids != prompt.ids]
    if not others:
        raise ValueError(f"swap has no subject that {model.name} can tell from {prompt.fact.subject!r}.")
    return others


def _subjects(swap: Subjects) -> list[str]:
    subjects = []
    for other in as_list(swap):
        subject = other.subject if isinstance(other, Fact) else other
        if not isinstance(subject, str):
            raise ValueError(f"swap takes subjects, or facts that have one, not {other!r:.80}.")
        subjects.append(subject)
    return subjects
