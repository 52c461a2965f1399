"""What the benchmarks share: a stopwatch, a memory gauge and a line of results."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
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


def measured(work: Callable[[], Any]) -> tuple[Any, float, int]:
    """The work's result, its seconds, and how far the resident size rose meanwhile, in bytes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # or what earlier work freed would hide this work's memory
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    result, seconds = timed(work)
    done.set()
    return result, seconds, max(sizes) - sizes[0]


def compare(work: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{work}: ffnmem {ours:.3g} s, {peer} {theirs:.3g} s, {theirs / ours:.1f}×", flush=True)
