"""Main memory: how much this process may use, and handing back what it has done with."""

import ctypes
import mmap
import os
import platform
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# How much of the mapped files, and how much freed memory, may stay resident.
RESIDENT_BYTES = 32 << 20
_SECONDS_BETWEEN_LOOKS = 0.02
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_FROM_HEAP = 512 << 20, 32 << 20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def available_memory(root: Path = Path("/")) -> int:
    """What is free, or less where a container or a job scheduler sets a limit."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _LIMIT_FILES:
                mount, name = _LIMIT_FILES[controller]
                own = Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    with suppress(OSError, ValueError):
                        path = root / "sys/fs/cgroup" / mount / folder / name
                        limits.append(int(path.read_text()))
    return min(limits)


def reuse_freed_memory() -> None:
    """Spare the page faults of allocating each activation afresh.

    It affects the whole process, so only the command line calls it, before torch is imported.
    """
    if _GLIBC:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)


class Trimmer:
    """Pages that a process has done with count as its own, and schedulers kill."""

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
            if _GLIBC and heap > self._in_use + RESIDENT_BYTES:
                # A deep model's pass leaves gigabytes of holes between the objects that outlive it.
                _GLIBC.malloc_trim(0)
                self._in_use = max(self._in_use, _resident()[1])


def _resident() -> tuple[int, int]:
    """The bytes of files, and all the others."""
    memory = psutil.Process().memory_info()
    return memory.shared, memory.rss - memory.shared
