"""Hand back pages that the process has done with. They count as its own, and schedulers kill."""

import mmap
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ffn_surgery.allocator import release_freed_memory

# How much of the mapped files, and how much freed memory, may stay resident.
RESIDENT_BYTES = 256 << 20
_SECONDS_BETWEEN_LOOKS = 0.02


class Trimmer:
    def __init__(self) -> None:
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._running = False
        # What was left by trimming: the files that are not ours, and the most ever in use.
        self._foreign = self._in_use = 0

    def watch(self, pages: mmap.mmap) -> None:
        with self._lock:
            self._maps.add(pages)

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def keep_trimming() -> None:
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                self.trim()

        if psutil.LINUX:
            self._running, (self._foreign, self._in_use) = True, _resident()
            threading.Thread(target=keep_trimming, daemon=True).start()
        try:
            yield
        finally:
            self._running = False
            done.set()

    def trim(self) -> None:
        """For work that touches pages faster than the thread looks."""
        if not self._running:
            return
        with self._lock:
            files, heap = _resident()
            if files > self._foreign + RESIDENT_BYTES:
                for pages in self._maps:
                    pages.madvise(mmap.MADV_DONTNEED)
                self._foreign = _resident()[0]
            self._foreign = min(self._foreign, files)
            if heap > self._in_use + RESIDENT_BYTES:
                release_freed_memory()
                self._in_use = max(self._in_use, _resident()[1])


def _resident() -> tuple[int, int]:
    """The bytes of files, and all the others."""
    memory = psutil.Process().memory_info()
    return memory.shared, memory.rss - memory.shared
