"""Decide which passes to run for some variants, and run them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch

from ffnmem.engine.answers import read_answers
from ffnmem.engine.forward import Branch, Pass
from ffnmem.engine.kv_cache import Trunk
from ffnmem.engine.memory import pass_tokens
from ffnmem.engine.openings import KeptOpenings, Sharing, opening_of, share
from ffnmem.engine.packing import NARROW, WIDEST_ROW
from ffnmem.engine.variants import Outcome, Read, Variant, within
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import current, scoped
from ffnmem.progress import progress

# What one more pass costs, in tokens: it streams all the weights from memory, and runs every block's Python.
_PASS_COST = {"cpu": 96, "gpu": 2048}


@dataclass(frozen=True)
class Wanted:
    gradient: bool = False
    ranks: bool = False
    distribution: bool = False
    head: bool = False


NOTHING = Wanted()


def sharing_of(model: Model, variants: Sequence[Variant]) -> Sharing:
    return share(model, variants, current().openings.get(model.bridge), cost_of_a_pass(model))


def opening_cost(model: Model, sharing: Sharing) -> int:
    """What it costs to compute the shared openings, in tokens."""
    return sum(
        cost_of_a_pass(model) // 2 + sum(stop - start for _, start, stop in own) for own in sharing.stages
    )


def from_embeddings(
    model: Model,
    variants: Sequence[Variant],
    wanted: Wanted,
    sharing: Sharing | None = None,
    *,
    keep: bool = False,
    stops: Sequence[int] = (),
) -> tuple[Trunk | None, list[Outcome]]:
    """Run variants from layer 0: first the openings that they share, and then each one's remaining tokens.

    If `stops` is given, each variant ends before its position in `stops`. With `keep`, the trunk that is
    returned caches every token that was computed, and not only the shared openings.
    """
    sharing = sharing or sharing_of(model, variants)
    rests = []
    for number, (variant, start) in enumerate(zip(variants, sharing.start.tolist(), strict=True)):
        changes = [*within(variant.changes, start, len(variant.prompt))] if start else variant.changes
        rest = Branch(
            replace(variant, changes=changes), number, 0, start, Outcome(), stops[number] if stops else None
        )
        if rest.width > 0:
            rests.append(rest)
            if keep:
                sharing.take([number], start, start + rest.width)
    kept = current().openings.get(model.bridge)
    earlier = kept.trunk if kept and sharing.start.any() else None
    trunk = Trunk(sharing.slots, with_inputs=keep, earlier=earlier) if keep or sharing.start.any() else None
    for stage in sharing.stages:
        stretches = [
            Branch(
                Variant(variants[n].prompt, [*within(variants[n].changes, start, stop)]),
                n,
                0,
                start,
                Outcome(),
                stop,
            )
            for n, start, stop in stage
        ]
        run_branches(model, stretches, trunk, NOTHING, fill=True)
    return trunk, run_branches(model, rests, trunk, wanted, fill=keep)


def run_branches(
    model: Model, branches: list[Branch], trunk: Trunk | None, wanted: Wanted, *, fill: bool = False
) -> list[Outcome]:
    gradient = wanted.gradient
    with model.network.running(), progress("Running the model", len(branches)) as advance:
        for group in passes(model, branches, gradient, packed=model.shares_rows):
            one = Pass(model, group, trunk, fill=fill)
            with torch.set_grad_enabled(gradient):
                hidden = one.forward()
            one.hand_out_values()
            if wanted.head:
                asked = {"gradient": gradient, "ranks": wanted.ranks, "distribution": wanted.distribution}
                slopes = read_answers(model, one.branches, hidden, **asked)
                if gradient and one.reading():
                    one.backward(hidden, slopes)
            advance(len(group))
    return [branch.outcome for branch in branches]


@contextmanager
def keeping_openings(model: Model, prompts: Iterable[Passage]) -> Iterator[None]:
    """Compute the tokens before these prompts' subjects once, and reuse them throughout the `with` block.

    The model's weights and hooks must not change inside the block.
    """
    found: dict[tuple[int, ...], Variant] = {}
    for prompt in prompts:
        own = opening_of(model, variant := Variant(prompt, reads=[Read("input", 0, prompt.subject)]))
        if own.ids and not own.changes:
            found[own.ids] = variant
    kept = current().openings.get(model.bridge)
    if found.keys() <= set(kept.ids if kept else ()):
        yield
        return
    variants = list(found.values())
    sharing, plain = sharing_of(model, variants), [Variant(variant.prompt) for variant in variants]
    trunk, _ = from_embeddings(model, plain, NOTHING, sharing, keep=True, stops=list(map(len, found)))
    assert trunk is not None
    with scoped(openings={model.bridge: KeptOpenings(list(found), trunk)}):
        yield


def cost_of_a_pass(model: Model) -> int:
    return _PASS_COST["cpu" if model.device.type == "cpu" else "gpu"]


def passes(
    model: Model, branches: list[Branch], gradient: bool, every_neuron: bool = False, *, packed: bool = False
) -> Iterator[list[Branch]]:
    """Group branches into passes. A pass ends when it is full, or its padding costs more than a new pass.

    Short branches that are `packed` into rows need next to no padding, whatever their widths.
    """
    if not branches:
        return
    most = pass_tokens(model, max(len(branch.variant.prompt) for branch in branches), gradient, every_neuron)
    pass_cost = cost_of_a_pass(model)
    if packed:
        narrow = [branch for branch in branches if branch.width <= NARROW]
        middling = [branch for branch in branches if NARROW < branch.width <= WIDEST_ROW // 2]
        apart = sum(branch.width for branch in narrow) > pass_cost
        for own in (narrow, middling) if apart else (narrow + middling,):
            yield from _even_parts(sorted(own, key=lambda branch: (branch.layer, branch.prompt)), most)
        branches = [branch for branch in branches if branch.width > WIDEST_ROW // 2]
    group: list[Branch] = []
    padding = 0
    for branch in sorted(branches, key=lambda b: (-b.width, b.layer, b.prompt)):
        if group:
            padding += group[0].width - branch.width
            if (len(group) + 1) * group[0].width > most or padding > pass_cost:
                yield group
                group, padding = [], 0
        group.append(branch)
    if group:
        yield group


def _even_parts(branches: list[Branch], most: int) -> Iterator[list[Branch]]:
    """As few parts of about `most` tokens as will do, all of a size."""
    starts = np.cumsum([0, *(branch.width for branch in branches)])
    numbers = starts[:-1] * math.ceil(starts[-1] / most) // max(starts[-1], 1)
    for _, part in groupby(zip(numbers, branches, strict=True), itemgetter(0)):
        yield [branch for _, branch in part]
