"""How much main memory this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil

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
