"""The neurons that tell two groups of sentences apart at one word."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import rankdata
from torch import Tensor

from ffnmem.engine.batches import scan
from ffnmem.memories.words import find_word
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.units import existing, unit_columns
from ffnmem.validation import check_count, check_repeats

_SHUFFLES_AT_A_TIME = 50
_TINY = 1e-12


@splits(whole=True)
@isolated
def contrast(
    model: Model,
    first: Iterable[str],
    second: Iterable[str],
    *,
    word: str | None = None,
    top_k: int | None = 100,
    permutations: int = 999,
    seed: int = 0,
) -> pd.DataFrame:
    """The `top_k` neurons whose activation at a word differs most between two groups of sentences.

    The word is the one that a sentence marks `[[like this]]`, or else its last `word`; an activation is the
    mean over the word's tokens. `score` is (`mean_first` − `mean_second`) ÷ (s + s₀), where s is the pooled
    standard deviation and s₀ its mean in the layer, which keeps near-silent neurons from winning.
    `auc` is the chance that a sentence of the first group fires the neuron more than one of the second.

    Among so many neurons some separate any two groups. `p_value` allows for that: it is the share of
    `permutations` shuffles of the sentences in which any neuron has as large an absolute score.
    """
    if top_k is not None:
        check_count("top_k", top_k)
    check_repeats("permutations", permutations)
    check_count("seed", seed, minimum=0)
    groups = [[group] if isinstance(group, str) else list(group) for group in (first, second)]
    size, other = map(len, groups)
    if min(size, other) < 2:
        raise ValueError(f"Each group needs at least two sentences, and they have {size} and {other}.")
    values = read_words(model, [*groups[0], *groups[1]], word)

    rng = np.random.default_rng(seed)
    labels = np.tile(np.arange(size + other) < size, (permutations + 1, 1))
    labels[1:] = rng.permuted(labels[1:], axis=1)
    centred = (values - values.mean(0)).double()
    blocks = torch.from_numpy(labels).double().split(_SHUFFLES_AT_A_TIME)
    # In a mixture most neurons never fire, and they would pull s₀ towards zero.
    counted = values.any(0).sum(1, keepdim=True).clamp(min=1) if model.network.mixtures else model.n_neurons
    score = _scores(centred, blocks[0][:1], counted).flatten().numpy()
    highest = torch.cat([_scores(centred, block, counted).abs().amax((1, 2)) for block in blocks]).numpy()

    best = np.argsort(-np.abs(score), kind="stable")
    best = best[existing(model, "neuron").ravel()[best]][:top_k]
    chosen = values.flatten(1)[:, best].double().numpy()
    # A shuffle that repeats the true grouping must count as a tie, whatever its rounding.
    lower = np.searchsorted(np.sort(highest), np.abs(score[best]) * (1 - 1e-9))
    return pd.DataFrame(
        {
            **unit_columns(model, "neuron", np.column_stack(np.divmod(best, model.n_neurons))),
            "score": score[best],
            "mean_first": chosen[:size].mean(0),
            "mean_second": chosen[size:].mean(0),
            "auc": (rankdata(chosen, axis=0)[:size].mean(0) - (size + 1) / 2) / other,
            "p_value": 1 - lower / len(highest),
        }
    )


def read_words(
    model: Model, sentences: Iterable[str], word: str | None = None, site: Site = "neurons"
) -> Float[Tensor, "sentence layer unit"]:
    """A site's mean over the tokens of each sentence's word, on the CPU."""
    positions = dict(find_word(model, sentence, word) for sentence in sentences)
    means: dict[Passage, list[Tensor]] = {excerpt: [] for excerpt in positions}

    def keep(rows: Sequence[Passage], _layer: int, values: Tensor) -> None:
        for excerpt, row in zip(rows, values, strict=True):
            means[excerpt].append(row[list(positions[excerpt])].float().mean(0).cpu())

    scan(model, sorted(positions, key=len), keep, site=site)
    return torch.stack([torch.stack(layers) for layers in means.values()])


def _scores(
    centred: Float[Tensor, "sentence layer neuron"],
    in_first: Float[Tensor, "shuffle sentence"],
    counted: Tensor | int,
) -> Float[Tensor, "shuffle layer neuron"]:
    """The `score` of `contrast` under each grouping. s₀ is a mean over the `counted` neurons of a layer."""
    count, size = len(centred), float(in_first[0].sum())
    weight = count / (size * (count - size))
    difference = torch.tensordot(in_first * weight, centred, dims=1)
    within = centred.square().sum(0) - difference.square() / weight
    spread = within.clamp_(min=0).div_(count - 2).sqrt_()
    return difference.div_(spread.add_(spread.sum(2, keepdim=True) / counted + _TINY))
