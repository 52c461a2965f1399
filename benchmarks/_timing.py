"""What the benchmarks share: a stopwatch, and a line of results."""

import time
from collections.abc import Callable
from typing import Any

import torch


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """The work's result, and the seconds that its quickest run took."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def compare(work: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{work}: ffnmem {ours:.3g} s, {peer} {theirs:.3g} s, {theirs / ours:.1f}×", flush=True)
