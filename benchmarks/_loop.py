"""The plain baseline of any verb: one `transformers` pass for each run of the model that its method needs."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from _timing import timed
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from ffnmem import Model
from ffnmem.model import engine, forward

LENGTHS = (1, 4, 8, 12, 16, 32, 64, 128, 256, 512)


def _state(model: Model) -> int:
    """Changes when weights are edited or grafted, or a verb hooks the model."""
    weights = sum(weight._version + weight.data_ptr() for weight in model.network.hf.parameters())
    return weights + sum(len(module._forward_hooks) for module in model.network._modules)


class Loop:
    """Counts the runs that a call asks of the engine, and prices each by timing a plain pass of its length.

    The count errs in the loop's favour. An unchanged prompt counts once for each state of the model, text
    that is only scanned needs no head, and hooks, tokenising, generated text and tables are free.
    """

    def __init__(self, model: Model) -> None:
        loader = AutoModelForMaskedLM if model.masked else AutoModelForCausalLM
        self.plain = loader.from_pretrained(model.recipe["source"]).eval().requires_grad_(False)
        self._price = cache(self._time)

    def seconds(self, work: Callable[[], Any]) -> float:
        """Do the work, and say how long the loop would take for it."""
        runs: dict[object, tuple[int, str]] = {}

        class Counting(forward.Pass):
            def forward(self, *, trim: bool = True) -> torch.Tensor:
                kind = "backward" if torch.is_grad_enabled() else "forward" if trim else "scan"
                state = _state(self.model)
                for variant in self.variants:
                    prompt = variant.prompt
                    run = (
                        variant if variant.changes or variant.cuts else (prompt.ids, id(prompt.noise), state)
                    )
                    if kind == "backward" or run not in runs:
                        runs[run] = len(prompt), kind
                return super().forward(trim=trim)

        with patch.object(engine, "Pass", Counting):
            work()
        return sum(self._between(*run) for run in runs.values())

    def _between(self, length: int, kind: str) -> float:
        above = max(int(np.searchsorted(LENGTHS, length)), 1)
        ends = LENGTHS[above - 1 : above + 1]
        return float(np.interp(length, ends, [self._price(end, kind) for end in ends]))

    def _time(self, length: int, kind: str) -> float:
        return timed(partial(self._pass, length, kind), repeats=3)[1]

    def _pass(self, length: int, kind: str) -> None:
        words = self.plain.get_input_embeddings()(torch.arange(length)[None])
        part = self.plain.base_model if kind == "scan" else self.plain
        output = part(inputs_embeds=words.requires_grad_(kind == "backward"))[0]
        if kind == "backward":
            output[0, -1].log_softmax(-1)[0].backward()
