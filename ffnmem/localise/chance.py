"""Random neurons that are like the chosen ones in all but being chosen."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy import ndarray

from ffnmem.engine.batches import batches
from ffnmem.engine.reading import read_site
from ffnmem.engine.results import effect_table
from ffnmem.engine.variants import Variant, change_units
from ffnmem.facts.fact import Facts
from ffnmem.model.language_model import Model
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import encode
from ffnmem.model.scope import isolated
from ffnmem.splitting import seed_for, splits
from ffnmem.units import Neurons, as_neurons
from ffnmem.validation import as_list, check_count, check_repeats

# A stand-in is one of this many neurons that are nearest in size.
_NEAREST = 20
_FACTORS = {"zeroed": 0.0, "doubled": 2.0}


def matched_random(
    sizes: Float[ndarray, "layer neuron"],
    pairs: Int[ndarray, "chosen 2"],
    count: int,
    rng: np.random.Generator,
) -> list[Int[ndarray, "chosen 2"]]:
    """`count` sets in which another neuron of the same layer and like size stands in for each of `pairs`.

    A set is smaller than `pairs` only where a layer has too few other neurons.
    """
    free = np.ones(sizes.shape, dtype=bool)
    free[pairs[:, 0], pairs[:, 1]] = False
    by_size = [
        order[own[order]] for order, own in zip(sizes.argsort(axis=1, kind="stable"), free, strict=True)
    ]
    candidates: list[tuple[int, list[int]]] = [(0, [])] * len(pairs)
    for layer in np.unique(pairs[:, 0]).tolist():
        own, others = np.flatnonzero(pairs[:, 0] == layer), by_size[layer]
        ordered, wanted = sizes[layer, others], sizes[layer, pairs[own, 1]]
        for number, size, middle in zip(own, wanted, np.searchsorted(ordered, wanted).tolist(), strict=True):
            near = slice(max(middle - _NEAREST - len(own), 0), middle + _NEAREST + len(own))
            candidates[number] = (
                layer,
                others[near][np.abs(ordered[near] - size).argsort(kind="stable")].tolist(),
            )

    def draw() -> ndarray:
        taken: dict[tuple[int, int], None] = {}
        for (layer, neurons), share in zip(candidates, rng.random(len(pairs)), strict=True):
            if pool := list(islice((n for n in neurons if (layer, n) not in taken), _NEAREST)):
                taken[layer, pool[int(share * len(pool))]] = None
        return np.array(list(taken), dtype=np.int64).reshape(-1, 2)

    return [draw() for _ in range(count)]


@splits()
@isolated
def against_chance(
    model: Model,
    facts: Facts,
    neurons: Neurons,
    *,
    sizes: int | Sequence[int] = (1, 2, 5, 10, 20, 50, 100),
    at: At = "all",
    samples: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """Zero, and double, the first `k` of `neurons` for each of `sizes`, beside `samples` matched random sets.

    A random neuron has the layer of the one it stands for, and about its mean absolute activation `at`.
    `change` is "zeroed" or "doubled", and `choice` is "top" or "random".
    """
    check_repeats("samples", samples)
    counts = as_list(sizes)
    for count in counts or [None]:
        check_count("Each of sizes", count)
    prompts, at = encode(model, facts), as_place(at)
    pairs = as_neurons(model, neurons)
    tables = []
    for batch in batches(model, prompts, "Trying random neurons"):
        batch.keep_trunk()
        for prompt, activations in zip(batch.prompts, read_site(batch, at), strict=True):
            size, own = activations.abs().mean(1).cpu().numpy(), pairs.of(prompt.fact)
            rng = np.random.default_rng(seed_for(seed, prompt.fact.id, prompt.text))
            rows, variants = [], [Variant(prompt)]
            for k in sorted({min(k, len(own)) for k in counts}):
                for sample, chosen in enumerate([own[:k], *matched_random(size, own[:k], samples, rng)]):
                    for change, factor in _FACTORS.items():
                        rows.append((change, k, "random" if sample else "top", sample))
                        variants.append(
                            Variant(prompt, change_units(chosen, prompt.positions(at), scale=factor))
                        )
            before, *after = batch.run(variants, ranks=True)
            columns = pd.DataFrame(rows, columns=["change", "k", "choice", "sample"])
            tables.append(effect_table(model, [prompt] * len(rows), [before] * len(rows), after, **columns))
    return pd.concat(tables, ignore_index=True)
