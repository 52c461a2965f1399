"""What fires a key: the places in a corpus where a neuron is most active (Geva et al. 2021)."""

import math
from collections.abc import Sequence, Sized
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ffnmem.facts.corpus import Corpus, read_corpus
from ffnmem.memories.corpus_scan import Search, Stretch, stretches
from ffnmem.memories.tally import Tally, join
from ffnmem.model.language_model import Model
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.splitting import Arguments, splits
from ffnmem.units import Neurons, as_neurons, unit_columns
from ffnmem.validation import check_count, check_result

MOST_SHADED = 1000


def _search(model: Model, neurons: Neurons | None, arguments: Arguments) -> Search:
    top_k, threshold, shading = (arguments[name] for name in ("top_k", "threshold", "shading"))
    check_count("top_k", top_k)
    if not isinstance(threshold, Real) or not math.isfinite(threshold):
        raise ValueError(f"threshold must be a finite number, not {threshold!r}.")
    pairs = as_neurons(model, neurons).pairs
    signs = np.full(len(pairs), -1.0 if arguments["lowest"] else 1.0)
    return Search(pairs, signs, top_k, float(threshold), shading)


@isolated
def _part(model: Model, neurons: Neurons | None, corpus: Corpus | None, **options: Any) -> Tally:
    return tally_corpus(model, _search(model, neurons, options), corpus)


def _merge(tallies: Sequence[Tally], _arguments: Arguments) -> Tally:
    return reduce(join, tallies)


def _finish(model: Model, tally: Tally, arguments: Arguments) -> pd.DataFrame:
    return trigger_table(model, _search(model, arguments["neurons"], arguments), tally)


@splits(over="corpus", stream=True, part=_part, merge=_merge, finish=_finish)
@isolated
def find_triggers(
    model: Model,
    neurons: Neurons | None = None,
    corpus: Corpus | None = None,
    *,
    top_k: int = 10,
    threshold: float = 0.0,
    lowest: bool = False,
    shading: bool = False,
) -> pd.DataFrame:
    """The `top_k` tokens of a corpus that fire each neuron most; None stands for every neuron.

    Each text is read on its own and to its end. Special tokens and a causal model's first position are left
    out, and of equal activations the earlier in the corpus ranks first. `context[start:end]` is the `token`,
    which is token number `position` of text number `text`.

    A neuron's rows also hold its `mean` activation and its `firing_rate`, the share of tokens above
    `threshold`; it is `dead` if there are none. `lowest` seeks the most negative activations instead, and
    counts those below −`threshold`. `shading` adds the context cut into `pieces`, and their `activations`.
    """
    options = {"top_k": top_k, "threshold": threshold, "lowest": lowest, "shading": shading}
    search = _search(model, neurons, options)
    return trigger_table(model, search, tally_corpus(model, search, corpus))


def tally_corpus(model: Model, search: Search, corpus: Corpus | None) -> Tally:
    count = len(search.pairs)
    if not count:
        raise ValueError("No neurons were given. To scan them all, pass None.")
    if search.shading and count > MOST_SHADED:
        raise ValueError(f"Shaded triggers are for at most {MOST_SHADED:,} neurons, not {count:,}.")
    check_result(count * search.top_k)
    total: Tally | None = None
    known = isinstance(corpus, Sized) and not isinstance(corpus, str)
    with progress("Reading text", len(corpus) if known else None) as advance:  # type: ignore[arg-type]
        for pieces, texts in stretches(model, read_corpus(corpus)):
            floor = total.activations()[:, -1] if total else np.full(count, -np.inf, dtype=np.float32)
            own = Stretch(model, search, pieces).tally(texts, floor)
            total = join(total, own) if total else own
            advance(texts)
    assert total is not None  # Even an empty corpus has one stretch.
    return total


def trigger_table(model: Model, search: Search, tally: Tally) -> pd.DataFrame:
    if not tally.tokens:
        raise ValueError("The corpus has no token to read: a causal model's first one is left out.")
    best = tally.best[tally.best["place"] >= 0]
    row, rank = np.divmod(best.index.to_numpy(), search.top_k)
    places = tally.places.drop(columns="view")
    rate = tally.totals["fired"].to_numpy() / tally.tokens
    return pd.DataFrame(
        {
            **unit_columns(model, "neuron", search.pairs[row]),
            "rank": rank + 1,
            "activation": best["activation"].to_numpy() * search.signs[row],
            **{name: column.array.take(best["place"].to_numpy()) for name, column in places.items()},
            "firing_rate": rate[row],
            "mean": tally.totals["sum"].to_numpy()[row] / tally.tokens,
            "dead": rate[row] == 0,
            **{name: best[name].to_numpy() for name in ("pieces", "activations") if search.shading},
        },
        copy=False,
    )
