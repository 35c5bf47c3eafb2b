"""Is this the same run? It is if its options, its weights and its data are.

`convert` keys its finished steps by that, `recover` its checkpoints, and `run` its results.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ffn_surgery.config import COMMANDS, SOURCES, Options
from ffn_surgery.errors import SurgeryError

# These change no weight, so work that was begun with other values still stands.
_INCIDENTAL = {
    *("out", "trust_remote_code", "device", "memory", "converted", "evaluation"),
    *("activation_checkpointing", "compile", "checkpoint_minutes", "keep_checkpoints", "tracker"),
    "allow_damaged",
    # Its noise is far below a gradient's, and the next machine may lack bf16.
    "mlp_precision",
}
# These change the report alone.
SHOWN = {"sample", "base_model"}
# Work in progress has read its models and data, and knows them by content and its steps by size.
_KNOWN_OTHERWISE = {"model", "revision", "original", "base", "data", "accumulation"}
_SAME_OR_AFRESH = "Give what it began with to resume, or another OUT to start afresh."


def identity(options: Options, is_finished: bool = False) -> dict[str, Any]:
    """The options that decide the result."""
    ignored = _INCIDENTAL if is_finished else _INCIDENTAL | SHOWN | _KNOWN_OTHERWISE
    excluded: dict[str, Any] = dict.fromkeys(ignored, True)
    excluded |= {} if is_finished else {SOURCES: {"__all__": {"data"}}}
    return options.model_dump(mode="json", exclude=excluded)


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """A line for each thing that has changed. An option newer than `then` had its default."""
    fields = {name: f for command in COMMANDS.values() for name, f in command.model_fields.items()}
    before = {
        name: to_jsonable_python(fields[name].default)
        for name in now.keys() & fields.keys() - then.keys()
    }
    before |= then
    changed = [name for name in now if before.get(name) != now[name]]
    return "".join(f"\n  {name}: {before.get(name)!r} -> {now[name]!r}" for name in changed)


def require_same(cause: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if changes := differences(then, now):
        raise SurgeryError(f"{cause}:{changes}", _SAME_OR_AFRESH)


def bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in _files(path))


def contents(path: Path) -> dict[str, Any]:
    touched = _last_touched(path)
    return {"touched": touched, "sha256": _sha256(path.resolve(), touched)}


def is_unchanged(path: Path, then: Mapping[str, Any]) -> bool:
    """Files are read only if they were touched, which a copy does without changing them."""
    return _last_touched(path) == then["touched"] or contents(path)["sha256"] == then["sha256"]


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
