"""Notice a request to save and stop: a signal to any process, or a file in OUT.work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ffn_surgery.team import Team

STOP_FILE = "stop"
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def watching_for_stop(work: Path, team: Team) -> Iterator[Callable[[], bool]]:
    """What it gives says whether this process has been asked. The file serves once."""
    signalled, file = threading.Event(), work / STOP_FILE
    with ExitStack() as stack:
        # Python lets no other thread handle signals.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, lambda *_: signalled.set())
            stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        if team.leads:
            stack.callback(file.unlink, missing_ok=True)
        yield lambda: signalled.is_set() or (team.leads and file.exists())
