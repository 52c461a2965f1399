"""A progress bar for long work, shown on a terminal and never in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import Progress

QUIET_SECONDS = 1.0
_busy = ContextVar("busy", default=False)


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar. Only the outermost bar shows, once the work is slow."""
    if _busy.get():
        yield lambda amount: None
        return
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(description, total=total)
    show_at = time.monotonic() + QUIET_SECONDS

    def advance(amount: float) -> None:
        bar.advance(task, amount)
        if console.is_interactive and time.monotonic() > show_at:
            bar.start()

    token = _busy.set(True)
    try:
        yield advance
    finally:
        _busy.reset(token)
        if bar.live.is_started:
            bar.stop()
