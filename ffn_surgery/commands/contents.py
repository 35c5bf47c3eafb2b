"""Whether a local model or data set still holds what it did."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any


def bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in _files(path))


def record(path: Path) -> dict[str, Any]:
    touched = _last_touched(path)
    return {"touched": touched, "sha256": _sha256(path.resolve(), touched)}


def is_unchanged(path: Path, then: Mapping[str, Any]) -> bool:
    """Files are read only if they were touched, which a copy does without changing them."""
    return _last_touched(path) == then["touched"] or record(path)["sha256"] == then["sha256"]


def _files(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def _last_touched(path: Path) -> int:
    # Unlike the time of modification, no tool sets this one back. Renaming a folder moves its own.
    return max(each.stat().st_ctime_ns for each in (path, *path.rglob("*")) if each.exists())


@cache
def _sha256(path: Path, touched: int) -> str:
    """Names count, since a picture's folder is its label."""
    digest = hashlib.sha256()
    for file in _files(path):
        with file.open("rb") as content:
            digest.update(bytes(file.relative_to(path)))
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
