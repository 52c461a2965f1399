"""Matrix products in bfloat16, for searches that need little precision.

Processors with bfloat16 instructions multiply twice as fast in that format. It is used to rank units, and to
find an edit's keys and targets. The effects of those units and edits are then measured in fp32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ffnmem.model.kernels import is_projection, matrix
from ffnmem.model.language_model import Model
from ffnmem.model.scope import overriding

# Smaller matrices gain nothing.
_LEAST_WEIGHTS = 2**18


class Screen:
    """Holds a bfloat16 copy of the model's projections as they are now, which is made at first use."""

    def __init__(self, model: Model) -> None:
        """The copy may take half of the model's memory budget. A larger model is ranked in fp32."""
        self.model, self._copies = model, {}  # type: ignore[var-annotated]
        pays = model.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        modules = filter(is_projection, nn.Module.modules(model.network.hf)) if pays else ()
        large = [m for m in modules if m.weight.numel() >= _LEAST_WEIGHTS and m.weight.dtype == torch.float32]  # type: ignore[operator]
        self._modules = large if 4 * sum(matrix(m).numel() for m in large) <= model.memory else []

    @contextmanager
    def ranking(self) -> Iterator[None]:
        with self.model.network.running(), overriding((m, partial(self._project, m)) for m in self._modules):
            yield

    def _project(self, module: Any, x: Tensor) -> Tensor:
        if module not in self._copies:
            self._copies[module] = matrix(module).to(torch.bfloat16, memory_format=torch.contiguous_format)
        product = F.linear(x.bfloat16(), self._copies[module]).float()
        return product if module.bias is None else product.add_(module.bias.detach())
