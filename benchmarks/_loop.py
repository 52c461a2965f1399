"""The plain baseline of any verb: a `transformers` pass for each run of the model that its method needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from _timing import timed
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from ffnmem import Model
from ffnmem.engine import answers, batches, forward
from ffnmem.engine import schedule as engine
from ffnmem.engine.variants import Variant
from ffnmem.model.scope import current

LENGTHS = (1, 4, 8, 12, 16, 32, 64, 128, 256, 512)
BATCH_TOKENS = 512


@dataclass
class Need:
    length: int
    backward: bool = False
    head: bool = False


def needs(model: Model, work: Callable[[], Any]) -> list[Need]:
    """Do the work, and list the runs that it asks of the engine.

    An unchanged prompt counts once for each state of the model. Generated text isn't counted.
    """
    found: dict[object, Need] = {}
    alive = []

    def of(variants: Sequence[Variant]) -> list[Need]:
        # This changes when weights are edited or grafted, or a verb hooks the model.
        state = tuple(map(id, current().weights.values())), len(model.in_force)
        alive.append(current())  # so that no id is used twice
        keys = [v if v.changes or v.cuts else (v.prompt.ids, id(v.prompt.noise), state) for v in variants]
        return [found.setdefault(key, Need(len(v.prompt))) for key, v in zip(keys, variants, strict=True)]

    class Counting(forward.Pass):
        def forward(self, **options: Any) -> torch.Tensor:
            for need in of([branch.variant for branch in self.branches if not branch.stop]):
                need.backward |= torch.is_grad_enabled()
            return super().forward(**options)

    def reading(model: Model, branches: Sequence[forward.Branch], *more: Any, **options: Any) -> torch.Tensor:
        for need in of([branch.variant for branch in branches]):
            need.head = True
        return answers.read_answers(model, branches, *more, **options)

    with (
        patch.object(batches, "Pass", Counting),
        patch.object(engine, "Pass", Counting),
        patch.object(engine, "read_answers", reading),
    ):
        work()
    return list(found.values())


class Loop:
    """Prices runs by timing plain passes of their length, with frozen weights and the head at one position.

    Hooks, padding, tokenising and tables are free.
    """

    def __init__(self, model: Model) -> None:
        loader = AutoModelForMaskedLM if model.masked else AutoModelForCausalLM
        # Left to itself, it takes the checkpoint's precision, and half precision is slow on a CPU.
        self.plain = loader.from_pretrained(model.recipe["source"], dtype=torch.float32)
        self.plain.eval().requires_grad_(False)
        self._price = cache(self._time)

    def seconds(self, runs: Sequence[Need], *, batched: bool) -> float:
        """One run a pass or, if `batched`, in passes of 512 tokens that are taken to be always full."""
        total = 0.0
        for run in runs:
            above = max(int(np.searchsorted(LENGTHS, run.length)), 1)
            ends = LENGTHS[above - 1 : above + 1]
            prices = [self._price(end, run.backward, run.head, batched) for end in ends]
            total += float(np.interp(run.length, ends, prices))
        return total

    def _time(self, length: int, backward: bool, head: bool, batched: bool) -> float:
        rows = BATCH_TOKENS // length if batched else 1
        return timed(partial(self._pass, rows, length, backward, head), repeats=2 if batched else 3)[1] / rows

    def _pass(self, rows: int, length: int, backward: bool, head: bool) -> None:
        words = self.plain.get_input_embeddings()(torch.arange(length).expand(rows, -1))
        last = self.plain.base_model(inputs_embeds=words.requires_grad_(backward))[0][:, -1]
        if head:
            last = self.plain.get_output_embeddings()(last).log_softmax(-1)
        if backward:
            last[:, 0].sum().backward()
