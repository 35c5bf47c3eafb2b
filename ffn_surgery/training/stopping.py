"""Notice a request to save and stop: a signal to any process, or a file in OUT.work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ffn_surgery.runtime.distributed import World

STOP_FILE = "stop"
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def watching_for_stop(work: Path, world: World) -> Iterator[Callable[[], bool]]:
    """What it gives says whether this process has been asked.

    The file serves once. An empty one is removed. One that holds something is kept, so it counts
    only if it was touched during this run.
    """
    signalled, file = threading.Event(), work / STOP_FILE

    def touched() -> int | None:
        with suppress(OSError):
            return file.stat().st_mtime_ns if file.is_file() else None
        return None

    def is_empty() -> bool:
        return touched() is not None and not file.stat().st_size

    def remove() -> None:
        if is_empty():
            file.unlink(missing_ok=True)

    at_first = None if is_empty() else touched()
    with ExitStack() as stack:
        # Python lets no other thread handle signals.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, lambda *_: signalled.set())
            stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        if world.is_main:
            stack.callback(remove)
        yield lambda: signalled.is_set() or (world.is_main and touched() not in (None, at_first))
