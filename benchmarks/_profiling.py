"""What a piece of work multiplies and holds in memory, and how fast the machine can multiply."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
import torch.nn.functional as F
from _timing import timed
from torch.profiler import profile

from ffnmem.model.kernels import linear

# For each kind of product, which of its arguments are the two factors.
_PRODUCTS = {
    "mkldnn::_linear_pointwise": 0,
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
}


@dataclass(frozen=True)
class Profile:
    """The FLOPs of the matrix products, their share of torch's time, and the most bytes held in tensors."""

    flops: int
    share: float
    memory: int


def profiled(work: Callable[[], Any]) -> Profile:
    with profile(record_shapes=True, profile_memory=True) as recorded:
        work()
    flops, in_products, in_all = 0, 0.0, 0.0
    for event in recorded.events():
        seconds = event.self_device_time_total or event.self_cpu_time_total
        in_all += seconds
        if event.name in _PRODUCTS:
            left, right = event.input_shapes[_PRODUCTS[event.name] :][:2]
            flops += 2 * math.prod(left) * math.prod(right[-2:]) // left[-1]
            in_products += seconds
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    return Profile(flops, in_products / in_all, max(held))


def peak_rates(device: torch.device) -> dict[str, float]:
    """The best FLOP/s of torch's default kernel and of the engine's, over a few large fp32 products."""
    rates: dict[str, float] = {}
    shapes = [(1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048)]
    for (name, kernel), (rows, inner, columns) in product(
        {"torch": F.linear, "engine": linear}.items(), shapes
    ):
        x, weight = torch.randn(rows, inner, device=device), torch.randn(columns, inner, device=device)
        seconds = timed(partial(kernel, x, weight), repeats=5)[1]
        rates[name] = max(rates.get(name, 0), 2 * rows * inner * columns / seconds)
    return rates
