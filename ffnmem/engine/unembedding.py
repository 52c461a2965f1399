"""The vocabulary head, applied to states and directions that never passed through the later blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.answers import read_answers
from ffnmem.engine.batches import run
from ffnmem.engine.forward import Branch
from ffnmem.engine.memory import logit_rows
from ffnmem.engine.variants import Outcome, Read, Variant
from ffnmem.facts.corpus import Corpus, read_corpus
from ffnmem.model.kernels import linear, matrix
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, excerpts
from ffnmem.model.scope import overriding

_CONTEXTS = 64
_CONTEXT_TOKENS = 64
_JACOBIAN_ROWS = 2048


def read_states(
    model: Model, prompts: Sequence[Passage], states: Float[Tensor, "answer model"]
) -> list[Outcome]:
    """The outcome of each prompt if the last block had left `states` at its answer's positions."""
    branches = [Branch(Variant(prompt), 0, 0, 0, Outcome()) for prompt in prompts]
    with model.network.running():
        read_answers(
            model, branches, states.to(model.arithmetic), gradient=False, ranks=True, distribution=False
        )
    return [branch.outcome for branch in branches]


def masked_text(model: Model, corpus: Corpus | None) -> list[Passage]:
    """The start of a corpus with some tokens masked: just enough contexts for a `Readout`."""
    passages: list[Passage] = []
    unknown = model.vocabulary.tokenizer.unk_token_id
    for excerpt in excerpts(model, read_corpus(corpus), length=_CONTEXT_TOKENS, predict=True):
        if excerpt.answer and 2 * excerpt.ids.count(unknown) < len(excerpt.body):
            passages.append(excerpt)
        if sum(len(passage.answer) for passage in passages) >= _CONTEXTS:
            break
    if not passages:
        raise ValueError(f"The corpus has too little text that {model.name} can read.")
    return passages


class Readout:
    """Turns an FFN's output vector into a change of each token's logit, relative to the vocabulary's mean.

    The vector is scaled to a root mean square of 1, and then goes through the norms between the FFN and the
    head, without their biases. A masked model's head is a nonlinear transform, which is replaced here by its
    mean Jacobian at the answers of `contexts`.
    """

    def __init__(self, model: Model, contexts: Sequence[Passage] = ()) -> None:
        model.require("parts", "Reading a value through the head")
        self.model = model
        self._unembedding = model.network.hf.get_output_embeddings()
        # A model's matrix is often padded with rows that belong to no token.
        self._weight = matrix(self._unembedding.original_component)[: len(model.vocabulary.tokenizer)]
        self._jacobian = self._mean_jacobian(contexts) if model.masked else None
        self._gain = self._logit_gain()

    def logits(
        self, by_layer: Iterable[tuple[int, Float[Tensor, "vector model"]]]
    ) -> Iterator[Float[Tensor, "some vocabulary"]]:
        """The readings of consecutive blocks of vectors. Layers with few vectors share a block."""
        size = logit_rows(self.model)
        waiting = torch.zeros(0, self.model.d_model, device=self.model.device)
        for layer, vectors in by_layer:
            with self.model.network.running():
                *full, waiting = torch.cat([waiting, self._written(layer, vectors)]).split(size)
            yield from map(self._centred, full)
        if len(waiting):
            yield self._centred(waiting)

    def _centred(self, vectors: Float[Tensor, "vector model"]) -> Float[Tensor, "vector vocabulary"]:
        if self._jacobian is None:
            features = _without_bias(self._before_unembedding, vectors)
        else:
            features = linear(vectors, self._jacobian)
        logits = linear(features, self._weight).float()
        logits = logits.sub_(logits.mean(1, keepdim=True))
        return logits if self._gain == 1 else logits.mul_(self._gain)

    def _logit_gain(self) -> float:
        """Granite and Cohere scale the unembedding's output. A soft cap has no effect on so small a logit."""
        state, small = torch.zeros(1, self.model.d_model, device=self.model.device), 2.0**-20
        with (
            self.model.network.running(),
            overriding([(self._unembedding, lambda x: x[..., :1] * 0 + small)]),
        ):
            return round(float(self.model.network.head(state.to(self.model.arithmetic))) / small, 6)

    def _written(self, layer: int, vectors: Float[Tensor, "vector model"]) -> Float[Tensor, "vector model"]:
        if (norm := self.model.network.wiring[layer].norm) is not None:
            vectors = _without_bias(norm, self._unit(vectors))
        return self._unit(vectors)

    def _unit(self, vectors: Float[Tensor, "vector model"]) -> Float[Tensor, "vector model"]:
        unit = torch.nn.functional.normalize(vectors.float(), dim=1) * vectors.shape[1] ** 0.5
        return unit.to(self.model.arithmetic)

    def _before_unembedding(self, states: Float[Tensor, "state model"]) -> Float[Tensor, "state feature"]:
        seen = []

        def keep(features: Tensor) -> Tensor:
            seen.append(features.squeeze(1).to(states.device))
            return features[..., :1]

        with self.model.network.running(), overriding([(self._unembedding, keep)]):
            self.model.network.head(states)
        return seen[0]

    def _mean_jacobian(self, contexts: Sequence[Passage]) -> Float[Tensor, "feature model"]:
        last = self.model.n_layers - 1
        variants = [Variant(p, reads=[Read("residual", last, p.answer)]) for p in islice(contexts, _CONTEXTS)]
        states = torch.cat([outcome.values[0] for outcome in run(self.model, variants)])[:_CONTEXTS]
        width = self._weight.shape[1]
        copies = min(width, _JACOBIAN_ROWS // len(states))
        rows = []
        with self.model.network.running(), torch.enable_grad():
            # Each copy of the contexts carries the gradient of another feature.
            repeated = states.to(self.model.arithmetic).repeat(copies, 1).requires_grad_()
            features = self._before_unembedding(repeated).view(copies, len(states), width)
            for first in range(0, width, copies):
                chosen = features.diagonal(first, dim1=0, dim2=2).sum()
                (gradient,) = torch.autograd.grad(chosen, repeated, retain_graph=True)
                rows.append(gradient.view(copies, len(states), -1).mean(1))
        return torch.cat(rows)[:width]


def _without_bias(function: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    results = function(torch.cat([vectors, torch.zeros_like(vectors[:1])]))
    return (results[:-1] - results[-1]).to(vectors.device)
