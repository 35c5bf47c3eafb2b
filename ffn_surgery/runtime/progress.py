"""Progress bars and log lines. Both go to stderr, so that stdout holds only results."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

type Advance = Callable[[float], None]

SECONDS_BETWEEN_LINES = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    if is_main_process():
        _console.print(message)


@contextmanager
def progress(
    description: str, total: float, done_before: float = 0, status: Callable[[], str] = str
) -> Iterator[Advance]:
    """A bar with the time remaining. A log file gets a line every half minute instead."""
    started = last_line = time.monotonic()
    live = _console.is_terminal and is_main_process()
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    # Work comes in phases of uneven speed, so the estimate looks back over the whole run.
    bar = Progress(*columns, console=_console, disable=not live, speed_estimate_period=float("inf"))
    task = bar.add_task(description, total=total)
    bar.update(task, completed=done_before)

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.update(task, advance=amount, description=description + status())
        now, done = time.monotonic(), bar.tasks[0].completed
        if not live and done > done_before and now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            left = timedelta(seconds=round((now - started) * (total - done) / (done - done_before)))
            log(f"{description}{status()}: {done / total:.0%}, {left} remaining")

    if live:
        with bar:
            yield advance
    else:
        yield advance
        log(f"{description}: done in {timedelta(seconds=round(time.monotonic() - started))}")
