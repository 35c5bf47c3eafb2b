"""Delete or overwrite only what ffn_surgery wrote.

OUT.work may hold anyone's files. One whose name starts with `ffn_surgery.` is ours. Any other is
ours only if what it holds shows that.
"""

import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ffn_surgery.errors import SurgeryError

type IsOurs = Callable[[Path], bool]

# What safetensors writes, before it gives the file its name.
_SAFETENSORS_TEMPORARY = r"\.tmp\w{6}"


def json_with(*keys: str) -> IsOurs:
    """A kill can leave one of ours empty, and an empty file has nothing to lose."""

    def is_ours(path: Path) -> bool:
        with suppress(OSError, ValueError):
            if path.is_file() and not path.is_symlink():
                stored = json.loads(content) if (content := path.read_bytes()) else {}
                wanted = {"format_version", *keys}
                return not content or (isinstance(stored, dict) and wanted <= stored.keys())
        return False

    return is_ours


def tensors_named(pattern: str) -> IsOurs:
    name = re.compile(f"{pattern}|{_SAFETENSORS_TEMPORARY}")
    return lambda path: bool(name.fullmatch(path.name)) and path.is_file() and not path.is_symlink()


def may_replace(path: Path, is_ours: IsOurs) -> bool:
    return not os.path.lexists(path) or is_ours(path)


def require_ours(path: Path, is_ours: IsOurs) -> None:
    """For a name that a command needs."""
    if not may_replace(path, is_ours):
        raise SurgeryError(
            f"{path} is in the way. It is damaged, or ffn_surgery did not write it, so it is kept.",
            "Move it elsewhere, or give another OUT.",
        )


def remove_ours(folder: Path, is_ours: IsOurs) -> None:
    """Our files in a folder, and then the folder if that was all."""
    with suppress(OSError):
        for path in filter(is_ours, list(folder.iterdir())):
            path.unlink()
        folder.rmdir()


def write_whole(path: Path, content: bytes) -> None:
    """It appears in one rename."""
    unfinished = path.with_name(f"ffn_surgery.{secrets.token_hex(6)}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
