"""Every file under a folder, once, whatever its links do."""

import os
from collections import deque
from pathlib import Path

from ffn_surgery.data.left_out import LeftOut

_LITTER = "__MACOSX", "__pycache__"


def files_under(root: Path, left_out: LeftOut) -> list[Path]:
    """Links to folders are followed last, so a folder is known by its own path if it has one."""
    real_root = root.resolve()
    files: list[Path] = []
    seen, waiting = {*real_root.parents}, deque([root])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            left_out.file(folder, "it links to a folder that is read already, or to one above")
            continue
        seen.add(real)
        entries = os.scandir(folder) if _is_open(folder, left_out) else ()
        for entry in sorted(entries, key=lambda entry: entry.name):
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name in _LITTER:
                left_out.file(path, "it is hidden")
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(path)
            elif entry.is_file(follow_symlinks=False) or path.is_file():
                files.append(path)
            elif path.is_dir():
                waiting.append(path)
            else:
                left_out.file(path, "it is a broken link, or no ordinary file")
    return sorted(files, key=lambda path: (path.parent.parts, path.name))


def _is_open(folder: Path, left_out: LeftOut) -> bool:
    if not (allowed := os.access(folder, os.R_OK | os.X_OK)):
        left_out.file(folder, "it is a folder that may not be read")
    return allowed
