"""Tell glibc's allocator when to keep freed memory and when to give it back."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_FROM_HEAP = 512 << 20, 32 << 20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Spare the page faults of allocating each activation afresh.

    It affects the whole process, so only the command line calls it, before torch is imported.
    """
    if _GLIBC:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)


def release_freed_memory() -> None:
    """A deep model's pass leaves gigabytes of holes between the small objects that outlive it."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
