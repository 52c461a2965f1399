"""The engine: what is the answer's log-probability if these activations change?

Methods describe `Variant`s and never loop over forward passes. The engine avoids repeated work:

- The trunk is a cache of the prompts' unchanged forward passes. A variant runs as a branch off the trunk,
  which skips the layers below its first change and, in a causal model, the positions before that change.
- An opening is a prefix of tokens that several prompts share. It is computed once.
- The vocabulary head runs only at the positions that predict the answer.

An outcome doesn't depend on what its variant is batched with.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.forward import Branch, Pass
from ffnmem.engine.kv_cache import Trunk
from ffnmem.engine.memory import batch_tokens, size_in_tokens
from ffnmem.engine.openings import Opening, Sharing, opening_of
from ffnmem.engine.schedule import (
    NOTHING,
    Wanted,
    cost_of_a_pass,
    from_embeddings,
    opening_cost,
    passes,
    run_branches,
    sharing_of,
)
from ffnmem.engine.sides import combined, other_variants
from ffnmem.engine.variants import Change, Cut, Outcome, Read, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage
from ffnmem.progress import progress

P = TypeVar("P", bound=Passage)


class _Seen(Exception):
    """Ends a scan's pass once the last layer has been observed."""


class Batch(Generic[P]):
    """Prompts whose unchanged passes are kept and shared by all their variants.

    A batch is stale once the weights change.
    """

    def __init__(self, model: Model, prompts: Sequence[P]) -> None:
        if model.hooked:  # A user's hook expects each prompt in a row of its own, from position 0.
            model = replace(model, shares_rows=False, shares_prefix=False)
        self.model, self.prompts = model, prompts
        self._sides = [side for prompt in prompts for side in prompt.sides]
        self._numbers = {id(side): number for number, side in enumerate(self._sides)}
        self._trunk: Trunk | None = None

    def run(
        self,
        variants: Iterable[Variant],
        *,
        gradient: bool = False,
        ranks: bool = False,
        distribution: bool = False,
        head: bool = True,
        keep: bool = False,
    ) -> list[Outcome]:
        """Each variant's outcome, in order.

        `gradient` adds a gradient for each read, `ranks` the answer's rank and the prediction, and
        `distribution` the whole vocabulary's log-probabilities. With `head=False` the vocabulary head is
        skipped, and an outcome holds only the reads. `keep` caches these passes as the batch's trunk. The
        variants must then be the batch's prompts, in order and with no changes.
        """
        wanted = Wanted(gradient, ranks, distribution, head)
        if head and len(self._sides) > len(self.prompts):
            sides = [(variant, *other_variants(variant)) for variant in variants]
            found = iter(self._run(list(chain.from_iterable(sides)), wanted, keep))
            return [combined(own[0], list(islice(found, len(own)))) for own in sides]
        return self._run(list(variants), wanted, keep)

    def _run(self, variants: list[Variant], wanted: Wanted, keep: bool) -> list[Outcome]:
        model = self.model
        if not variants:
            return []
        if keep and self._trunk is None and model.shares_layers:
            # A backward pass over a causal model's whole prompts would cost more than a second pass.
            if len(variants) == len(self._sides) and not (wanted.gradient and model.shares_prefix):
                self._trunk, outcomes = from_embeddings(model, variants, wanted, keep=True)
                return outcomes
            self.keep_trunk()
        branches = [self._branch(variant) for variant in variants]
        if self._trunk is None:
            sharing = sharing_of(model, variants)
            if not (model.shares_layers and self._trunk_pays(branches, sharing, wanted.gradient)):
                return from_embeddings(model, variants, wanted, sharing)[1]
            self.keep_trunk()
        return run_branches(model, branches, self._trunk, wanted)

    def keep_trunk(self) -> None:
        """Run and cache the unchanged passes now. `run` does so only if that saves work in the same call."""
        if self._trunk is None and self.model.shares_layers:
            self._trunk = from_embeddings(self.model, list(map(Variant, self._sides)), NOTHING, keep=True)[0]

    def _branch(self, variant: Variant) -> Branch:
        last = self.model.n_layers - 1
        layer, start = last, min(variant.prompt.answer, default=len(variant.prompt) - 1)
        steps: Iterable[Change | Read | Cut] = chain(variant.changes, variant.reads, variant.cuts)
        for step in steps:
            layer, start = min(layer, step.layer), min((start, *step.positions))
        start = start if self.model.shares_prefix else 0
        return Branch(variant, self._numbers[id(variant.prompt)], layer, start, Outcome())

    def _trunk_pays(self, branches: list[Branch], sharing: Sharing, gradient: bool) -> bool:
        """Whether computing a trunk and branching from it costs less than running each variant from layer 0.

        Costs are counted in tokens × layers. A backward pass covers only the layers above a change.
        """
        depth = self.model.n_layers
        layer, start, width = np.array([(b.layer, b.start, b.width) for b in branches]).T
        alone = (start + width - sharing.start) @ (depth + gradient * (depth - layer)) + depth * opening_cost(
            self.model, sharing
        )
        branching = width @ ((1 + gradient) * (depth - layer)) + depth * cost_of_a_pass(self.model) // 2
        if alone <= branching:
            return False
        trunk = sharing_of(self.model, list(map(Variant, self._sides)))
        return alone > branching + depth * (
            sum(map(len, self._sides)) - trunk.start.sum() + opening_cost(self.model, trunk)
        )


def batches(
    model: Model,
    prompts: Iterable[P],
    description: str = "Running the model",
    *,
    every_neuron: bool = True,
    read: Callable[[P], Sequence[int]] = lambda prompt: range(len(prompt)),
) -> Iterator[Batch[P]]:
    """Group consecutive prompts into batches that fit in the memory budget.

    The budget allows for every neuron's activation and gradient. With `every_neuron=False`, a mixture of
    experts is budgeted only for the neurons of its chosen experts. `read` gives the positions of a prompt
    that will be read. Tokens before those positions cost nothing if the previous prompt starts with them too.
    """
    most, tokens, last = batch_tokens(model, every_neuron), 0.0, Opening(())
    group: list[P] = []
    with progress(description, len(prompts) if isinstance(prompts, Sized) else None) as advance:
        for prompt in prompts:
            own = opening_of(model, Variant(prompt, reads=[Read("input", 0, read(prompt))]))
            whole = sum(size_in_tokens(model, side, every_neuron) for side in prompt.sides)
            shared, last = own.in_common(last) * len(prompt.sides), own
            if group and tokens + whole - shared > most:
                yield Batch(model, group)
                advance(len(group))
                group, tokens, shared = [], 0.0, 0
            group.append(prompt)
            tokens += whole - shared
        if group:
            yield Batch(model, group)


def in_batching_order(model: Model, prompts: Iterable[P]) -> list[P]:
    """Sort prompts by their tokens, to share prefixes, or by length if the model needs padded rows."""
    return sorted(prompts, key=lambda prompt: prompt.ids if model.shares_rows else (len(prompt),))


def run(
    model: Model,
    variants: Sequence[Variant],
    *,
    gradient: bool = False,
    ranks: bool = False,
    distribution: bool = False,
) -> list[Outcome]:
    """`Batch.run` for variants of any number of prompts."""
    by_prompt: dict[Passage, list[Variant]] = {}
    for variant in variants:
        by_prompt.setdefault(variant.prompt, []).append(variant)
    outcomes: dict[Variant, Outcome] = {}
    for batch in batches(
        model,
        in_batching_order(model, by_prompt),
        every_neuron=False,
        read=lambda _: (),
    ):
        own = [variant for prompt in batch.prompts for variant in by_prompt[prompt]]
        results = batch.run(own, gradient=gradient, ranks=ranks, distribution=distribution)
        outcomes.update(zip(own, results, strict=True))
    return [outcomes[variant] for variant in variants]


def scan(
    model: Model,
    prompts: Iterable[P],
    observe: Callable[[Sequence[P], int, Float[Tensor, "row position unit"]], None],
    *,
    site: Site = "neurons",
    layers: Iterable[int] | None = None,
) -> None:
    """Stream prompts through the model, and show `observe` their rows at each layer, padded on the right.

    Nothing is copied or kept, and neither the head nor the blocks above the last of `layers` are run.
    """
    layers = sorted(set(range(model.n_layers) if layers is None else layers))

    def show(rows: Sequence[P], layer: int, x: Tensor) -> None:
        observe(rows, layer, x.view(len(rows), -1, x.shape[-1]))
        if layer == layers[-1]:
            raise _Seen

    for batch in batches(model, prompts, "Reading text", every_neuron=False):
        whole = [Branch(Variant(prompt), n, 0, 0, Outcome()) for n, prompt in enumerate(batch.prompts)]
        for group in passes(model, whole, gradient=False, every_neuron=site == "neurons"):
            rows = [batch.prompts[branch.prompt] for branch in group]
            with model.network.running(), suppress(_Seen):
                Pass(model, group).forward(
                    watch=[(site, layer, partial(show, rows, layer)) for layer in layers]
                )
