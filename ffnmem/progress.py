"""Progress bars for long work, shown on a terminal or in a notebook and never in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import Progress

QUIET_SECONDS = 1.0


@cache
def _bars() -> Progress:
    return Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    )


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. The bar shows once its work is slow, below any outer one."""
    bars = _bars()
    own = bars.add_task(description, total=total, visible=False)

    def advance(amount: float) -> None:
        bars.advance(own, amount)
        if bars.console.is_interactive or bars.console.is_jupyter:
            for task in bars.tasks:
                if (task.elapsed or 0) > QUIET_SECONDS:
                    task.visible = True
                    bars.start()

    try:
        yield advance
    finally:
        bars.remove_task(own)
        if not bars.tasks and bars.live.is_started:
            bars.stop()
