"""What an edit must leave alone: ordinary text, and the second moment of the neurons' activations on it."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import cycle, islice, zip_longest

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import scan
from ffnmem.engine.decoding import continuations
from ffnmem.engine.memory import room_for
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.model.disk_cache import DiskCache, as_tensor
from ffnmem.model.kernels import linear
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, excerpts
from ffnmem.validation import check_count

CORPUS_TOKENS = 100_000
SAMPLED_TOKENS_PER_NEURON = 6
# Mean squares are far fewer numbers than a whole moment, and need every layer to be run.
_MEAN_SQUARE_TOKENS = 8192
_EXCERPT = 64
_SHRINKAGE = 0.5
_SENTENCE_START = re.compile(r"(?:^|(?<=[.!?] ))[A-Z]\w* \w+|(?:^|(?<=[。！？]))\w{3}", re.MULTILINE)


class Ordinary:
    """Ordinary text, on which an edit should change little, and the statistics of the activations on it.

    The text is the first `tokens` tokens of `corpus`, or is sampled from the model if there is no corpus. An
    instance is valid only for the weights that the model has when the instance is made. The samples and
    statistics are cached on disk.
    """

    def __init__(self, model: Model, corpus: Corpus | None, tokens: int | None = None) -> None:
        if corpus is None and model.masked:
            raise ValueError(
                f"{model.name} is a masked model, which can't sample text, so editing it needs corpus=. "
                "Pass your own texts, or the package's few pages: corpus=ffnmem.read_corpus(None)."
            )
        if tokens is None:
            tokens = SAMPLED_TOKENS_PER_NEURON * model.n_neurons if corpus is None else CORPUS_TOKENS
        check_count("corpus_tokens", tokens)
        self.model, self._cache = model, DiskCache(model)
        texts = self._sample(tokens) if corpus is None else read_corpus(corpus)
        self.excerpts = _first(excerpts(model, texts, length=_EXCERPT), tokens)
        if not self.excerpts:
            raise ValueError(f"The corpus holds no token that {model.name} reads.")
        self._roots: dict[int, Tensor] = {}

    def roots(self, layers: Sequence[int]) -> list[Float[Tensor, "neuron neuron"]]:
        """Each layer's lower Cholesky factor of the shrunk second moment E[k kᵀ] of its activations."""
        if missing := [layer for layer in layers if layer not in self._roots]:
            moments = self._means("moment", self.excerpts, missing, lambda rows: linear(rows.T, rows.T))
            for layer, moment in zip(missing, moments, strict=True):
                moment.diagonal().copy_(self._shrunk(moment.diagonal(), self.excerpts))
                self._roots[layer] = torch.linalg.cholesky(moment)
        return [self._roots[layer] for layer in layers]

    @cached_property
    def mean_squares(self) -> list[Float[Tensor, " neuron"]]:
        """The diagonal of each layer's shrunk second moment."""
        some = _first(self.excerpts, _MEAN_SQUARE_TOKENS)
        means = self._means("squares", some, range(self.model.n_layers), lambda rows: rows.square().sum(0))
        return [self._shrunk(mean, some) for mean in means]

    def _shrunk(self, diagonal: Float[Tensor, " neuron"], texts: list[Passage]) -> Float[Tensor, " neuron"]:
        """Regularise the second moment's diagonal, more strongly when there is less text.

        Without this, a direction that the text happens not to use would look free for an edit to change. Each
        entry also grows by a small share of itself, which keeps the Cholesky factorisation stable in fp32
        despite the few neurons whose activations dwarf all others.
        """
        share = _SHRINKAGE * len(diagonal) / (len(diagonal) + sum(map(len, texts)))
        typical = diagonal.clamp(max=diagonal.quantile(0.99)).mean().clamp(min=1e-12)
        return diagonal * (1 + 1e-3) + share * typical

    def _means(
        self, name: str, texts: list[Passage], layers: Iterable[int], total: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Each layer's mean of `total` per token, from the cache or else from one pass over the texts.

        Special tokens and first positions count too: a model breaks when an edit moves their states.
        """
        ids = [text.ids for text in texts]
        names = {layer: f"{name}-{layer}" for layer in layers}
        found = {n: mean for n, own in names.items() if (mean := self._cache.recall(own, ids)) is not None}
        sums: dict[int, Tensor] = {}

        def add(rows: Sequence[Passage], layer: int, activations: Tensor) -> None:
            real = torch.cat([row[: len(text)] for text, row in zip(rows, activations, strict=True)])
            part = total(real.float())
            sums[layer] = sums[layer].add_(part) if layer in sums else part

        # A layer's sum, and the part that is being added to it, are on the model's device.
        missing = sorted(names.keys() - found.keys())
        together = max(1, room_for(self.model, self.model.n_neurons ** (2 if name == "moment" else 1)) - 1)
        for start in range(0, len(missing), together):
            scan(self.model, texts, add, layers=missing[start : start + together])
            for layer in list(sums):
                found[layer] = sums.pop(layer).div_(sum(map(len, texts))).cpu()
                if not found[layer].isfinite().all():
                    raise ValueError(f"Some of {self.model.name}'s activations on the corpus are not finite.")
                self._cache.keep(names[layer], ids, found[layer])
        return [found[layer] for layer in names]

    def _sample(self, tokens: int) -> list[str]:
        """Continue the first words of the package's sentences, so that both its languages are protected."""
        if (kept := self._cache.recall("sample", tokens)) is None:
            model = self.model
            starts = [_SENTENCE_START.findall("\n".join(bundled_corpus(code))) for code in ("en", "zh")]
            mixed = filter(None, (start for pair in zip_longest(*starts) for start in pair))
            openings = list(excerpts(model, islice(cycle(mixed), -(-tokens // _EXCERPT))))
            rest = continuations(model, openings, _EXCERPT - min(map(len, openings)), seed=0)
            whole = [[*opening.ids, *more] for opening, more in zip(openings, rest, strict=True)]
            texts = model.vocabulary.tokenizer.backend_tokenizer.decode_batch(whole, skip_special_tokens=True)
            kept = self._cache.keep("sample", tokens, as_tensor(json.dumps(texts).encode()))
        return json.loads(kept.numpy().tobytes())


def _first(texts: Iterable[Passage], tokens: int) -> list[Passage]:
    kept = []
    for text in texts:
        kept.append(text)
        if (tokens := tokens - len(text)) <= 0:
            break
    return kept
