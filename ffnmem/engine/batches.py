"""The engine: what is the answer's log-probability if these activations change?

Methods describe `Variant`s and never loop over forward passes. The engine saves the layers below a variant's
first change, the positions before it, and the head anywhere but at the answer. An outcome doesn't depend on
what its variant is batched with.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Generic, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.answers import read_answers
from ffnmem.engine.forward import Branch, Pass
from ffnmem.engine.kv_cache import Trunk
from ffnmem.engine.memory import batch_tokens, pass_tokens
from ffnmem.engine.sides import combined, other_variants
from ffnmem.engine.variants import Change, Cut, Outcome, Read, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage
from ffnmem.progress import progress

P = TypeVar("P", bound=Passage)

# What one more pass costs, in tokens: it streams all the weights from memory, and runs every block's Python.
_PASS_COST = {"cpu": 96, "gpu": 2048}


class _Seen(Exception):
    """Ends a scan's pass once the last layer has been observed."""


class Batch(Generic[P]):
    """Prompts whose unchanged passes are kept and shared by all their variants.

    A batch is stale once the weights change.
    """

    def __init__(self, model: Model, prompts: Sequence[P]) -> None:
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
    ) -> list[Outcome]:
        """Each variant's outcome, in order.

        `gradient` adds a gradient for each read, `ranks` the answer's rank and the prediction, and
        `distribution` the whole vocabulary's log-probabilities. Without `head` there are only the reads.
        """
        if head and len(self._sides) > len(self.prompts):
            sides = [(variant, *other_variants(variant)) for variant in variants]
            found = iter(self._run(chain.from_iterable(sides), gradient, ranks, distribution, head))
            return [combined(own[0], list(islice(found, len(own)))) for own in sides]
        return self._run(variants, gradient, ranks, distribution, head)

    def _run(
        self, variants: Iterable[Variant], gradient: bool, ranks: bool, distribution: bool, head: bool
    ) -> list[Outcome]:
        branches = [self._branch(variant) for variant in variants]
        if self._trunk is None and self._trunk_pays(branches, gradient):
            self.keep_trunk()
        if self._trunk is None:
            branches = [Branch(b.variant, b.prompt, 0, 0, b.outcome) for b in branches]
        with self.model.network.running(), progress("Running the model", len(branches)) as advance:
            for group in _passes(self.model, branches, gradient):
                one = Pass(self.model, group, self._trunk)
                with torch.set_grad_enabled(gradient):
                    hidden = one.forward()
                one.hand_out_values()
                if head:
                    wanted = {"gradient": gradient, "ranks": ranks, "distribution": distribution}
                    slopes = read_answers(self.model, one.branches, hidden, **wanted)
                    if gradient and one.reading():
                        one.backward(hidden, slopes)
                advance(len(group))
        return [branch.outcome for branch in branches]

    def keep_trunk(self) -> None:
        """Run the unchanged passes now. `run` does so itself if they pay within that one call."""
        if self._trunk is None and self.model.shares_layers:
            trunk = Trunk(len(self._sides), max(map(len, self._sides)))
            with self.model.network.running():
                for group in _passes(self.model, _unchanged(self._sides), gradient=False):
                    Pass(self.model, group, fill=trunk).forward()
            self._trunk = trunk

    def _branch(self, variant: Variant) -> Branch:
        last = self.model.n_layers - 1
        layer, start = last, min(variant.prompt.answer, default=len(variant.prompt) - 1)
        steps: Iterable[Change | Read | Cut] = chain(variant.changes, variant.reads, variant.cuts)
        for step in steps:
            layer, start = min(layer, step.layer), min((start, *step.positions))
        start = start if self.model.shares_prefix else 0
        return Branch(variant, self._numbers[id(variant.prompt)], layer, start, Outcome())

    def _trunk_pays(self, branches: list[Branch], gradient: bool) -> bool:
        depth = self.model.n_layers
        saved = sum(depth * len(b.variant.prompt) - (depth - b.layer) * b.width for b in branches)
        if gradient:
            saved += sum((depth - b.layer) * b.start for b in branches)
        return saved > depth * (sum(map(len, self._sides)) + _pass_cost(self.model) // 2)


def batches(
    model: Model, prompts: Iterable[P], description: str = "Running the model", *, every_neuron: bool = True
) -> Iterator[Batch[P]]:
    """Consecutive prompts, as many at a time as fit in the budget with every neuron's value and gradient.

    Without `every_neuron`, a mixture of experts has room only for the neurons that fire.
    """
    most = batch_tokens(model, every_neuron)
    group: list[P] = []
    rows = longest = 0
    with progress(description, len(prompts) if isinstance(prompts, Sized) else None) as advance:
        for prompt in prompts:
            if group and (rows + len(prompt.sides)) * max(longest, len(prompt)) > most:
                yield Batch(model, group)
                advance(len(group))
                group, rows, longest = [], 0, 0
            group.append(prompt)
            rows, longest = rows + len(prompt.sides), max(longest, len(prompt))
        if group:
            yield Batch(model, group)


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
    for batch in batches(model, sorted(by_prompt, key=len), every_neuron=False):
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
        for group in _passes(
            model, _unchanged(batch.prompts), gradient=False, every_neuron=site == "neurons"
        ):
            rows = [batch.prompts[branch.prompt] for branch in group]
            with model.network.running(), suppress(_Seen):
                Pass(model, group).forward(
                    watch=[(site, layer, partial(show, rows, layer)) for layer in layers]
                )


def _unchanged(prompts: Sequence[Passage]) -> list[Branch]:
    return [Branch(Variant(prompt), number, 0, 0, Outcome()) for number, prompt in enumerate(prompts)]


def _pass_cost(model: Model) -> int:
    return _PASS_COST["cpu" if model.device.type == "cpu" else "gpu"]


def _passes(
    model: Model, branches: list[Branch], gradient: bool, every_neuron: bool = False
) -> Iterator[list[Branch]]:
    """Group branches of like width. A pass ends when it is full, or its padding costs more than another."""
    if not branches:
        return
    most = pass_tokens(model, max(len(branch.variant.prompt) for branch in branches), gradient, every_neuron)
    pass_cost = _pass_cost(model)
    group: list[Branch] = []
    padding = 0
    for branch in sorted(branches, key=lambda b: (-b.width, b.layer, b.prompt)):
        if group:
            padding += group[0].width - branch.width
            if (len(group) + 1) * group[0].width > most or padding > pass_cost:
                yield group
                group, padding = [], 0
        group.append(branch)
    yield group
