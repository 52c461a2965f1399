"""Trace single neurons."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from numpy import ndarray

from ffnmem.engine.results import prompt_table
from ffnmem.engine.sides import carried
from ffnmem.engine.variants import Change, Variant
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.model.language_model import Model
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.splitting import splits
from ffnmem.tracing.corruption import Corrupt, Swap, corruption
from ffnmem.tracing.pairs import Pair, effects, paired, separate_sides
from ffnmem.units import Neurons, Pairs, as_neurons, existing, for_facts, unit_columns
from ffnmem.validation import check_count, check_result

CANDIDATES_PER_RESULT = 3


@splits()
@isolated
def trace_neurons(
    model: Model,
    facts: Facts,
    neurons: Neurons | None = None,
    *,
    at: At = "subject_last",
    top_k: int | None = 20,
    samples: int = 10,
    swap: Swap | None = None,
    seed: int = 0,
    noise: float = 3.0,
) -> pd.DataFrame:
    """Corrupt the subject as `trace` does, and restore one neuron's clean activation `at` some positions.

    Each prompt gets the `top_k` largest effects, measured exactly, or with `top_k=None` all of them. The
    candidates are `neurons`, or else the 3 × `top_k` that a gradient puts first.
    """
    if top_k is not None:
        check_count("top_k", top_k)
    facts, at = as_facts(facts), as_place(at)
    prompts = encode(model, facts)
    sides = {prompt: separate_sides(prompt) for prompt in prompts}
    corrupt = corruption(
        model,
        [side for own in sides.values() for side in own],
        samples=samples,
        noise=noise,
        swap=swap,
        seed=seed,
    )
    positions = {prompt: prompt.positions(at) for prompt in prompts}
    given = None if neurons is None else as_neurons(model, neurons)
    if given is None:
        every = model.n_layers * model.n_neurons
        check_result(len(prompts) * min(top_k or every, every))

    tables = []
    with progress("Tracing neurons", len(prompts)) as advance:
        for prompt, own in positions.items():
            places = {side: carried(prompt, side, own)[1] for side in sides[prompt]}
            units = (
                given.of(prompt.fact) if given else _screen(model, places, corrupt, top_k, prompt.contested)
            )
            found = [_measure(model, *one, corrupt, units) for one in places.items()]
            columns = {**found[0][1], **effects(prompt, np.stack([logprobs for logprobs, _ in found]))}
            table = prompt_table([prompt], len(units), **unit_columns(model, "neuron", units), **columns)
            tables.append(table.sort_values("effect", ascending=False, kind="stable")[:top_k])
            advance(1)
    return for_facts(pd.concat(tables, ignore_index=True), facts)


def _screen(
    model: Model, places: dict[Prompt, list[int]], corrupt: Corrupt, top_k: int | None, contested: bool
) -> Pairs:
    """The neurons with the largest first-order effect on the probability, or on the margin over a rival."""
    estimates, logprobs, signs = [], [], []
    for _, pairs in paired(model, list(places), corrupt, ["neurons"], ["neurons"], gradient=True):
        for pair in pairs:
            own = list(pair.sources(places[pair.clean.prompt]).values())
            estimates.append(pair.first_order("neurons")[:, own].sum(1))
            logprobs.append(pair.corrupted.logprob)
            signs.append(-1.0 if pair.clean.prompt is list(places)[-1] else 1 / max(len(places) - 1, 1))
    # The change of p is p times that of log p. A softmax weighs the runs by p without underflow.
    weights = estimates[0].new_tensor(signs) if contested else estimates[0].new_tensor(logprobs).softmax(0)
    mean = torch.einsum("s,sln->ln", weights, torch.stack(estimates))
    real = torch.from_numpy(existing(model, "neuron"))
    count = min(CANDIDATES_PER_RESULT * (top_k or mean.numel()), int(real.sum()))
    best = mean.where(real.to(mean.device), -torch.inf).flatten().topk(count).indices
    return torch.stack(torch.unravel_index(best, mean.shape), dim=1).cpu().numpy()


def _measure(
    model: Model, prompt: Prompt, positions: Sequence[int], corrupt: Corrupt, units: Pairs
) -> tuple[ndarray, dict[str, ndarray]]:
    """Restore each neuron in turn. Gives the log-probabilities for `effects`, and the activations."""
    layer, neuron = torch.from_numpy(units).T
    rows, activations = [], []
    for batch, pairs in paired(model, [prompt], corrupt, ["neurons"], ["neurons"]):
        outcomes = batch.run(v for pair in pairs for v in _restored(pair, positions, units.tolist()))
        restored = np.reshape([outcome.logprob for outcome in outcomes], (len(pairs), len(units)))
        for pair, logprobs in zip(pairs, restored, strict=True):
            rows.append(np.r_[pair.clean.logprob, pair.corrupted.logprob, logprobs])
            runs = (pair.clean, list(positions)), (pair.corrupted, list(pair.sources(positions)))
            means = [run.values["neurons"][:, places].mean(1)[layer, neuron] for run, places in runs]
            activations.append(torch.stack(means).cpu().numpy())
    clean, corrupted = np.mean(activations, axis=0, dtype=float)
    return np.stack(rows), {"activation": clean, "activation_corrupted": corrupted}


def _restored(pair: Pair, positions: Sequence[int], units: Iterable[Sequence[int]]) -> Iterator[Variant]:
    sources = pair.sources(positions)
    places, clean = list(sources), pair.clean.values["neurons"][:, list(sources.values())]
    for layer, neuron in units:
        change = Change("neurons", layer, places, (neuron,), 0.0, clean[layer, :, neuron, None])
        yield Variant(pair.corrupted.prompt, [change])
