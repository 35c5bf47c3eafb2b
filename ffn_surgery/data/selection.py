"""Draw the rows to fit on and the rows to hold out, for models that take a row at a time."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.config import DataOptions
from ffn_surgery.data.files import Row
from ffn_surgery.data.sample import (
    CHARACTERS_PER_TOKEN,
    HUB_CHARACTERS,
    LARGEST_HELD_OUT_SHARE,
    Sample,
)
from ffn_surgery.data.sources import is_local

# A longer text may be truncated, so it is not counted on for more.
_LONGEST_TEXT = 1024


class Drawn(NamedTuple):
    """Rows with the same `identity` have the same inputs."""

    identity: bytes
    row: Row


@dataclass(frozen=True)
class Selection:
    """Two lists in random order, each longer than needed. They may overlap."""

    pool: list[Drawn]
    reserve: list[Drawn]
    rows_seen: int


def select_rows(
    rows: Iterable[Row],
    inputs: Sequence[str],
    options: DataOptions,
    purpose: str,
    held_out_tokens: int,
    least_tokens: int,
) -> Selection:
    """`inputs` names the columns that make two rows the same, when anything is held out.

    A row gives at least `least_tokens` besides its text. The reserve depends on neither the seed
    nor the purpose, so a row that `convert` fitted on cannot later flatter a model in `recover`.
    """
    room = (options.tokens + held_out_tokens) * CHARACTERS_PER_TOKEN
    pool: Sample[Drawn] = Sample(f"{purpose} {options.seed}", room)
    reserve: Sample[Drawn] = Sample("held out", held_out_tokens * CHARACTERS_PER_TOKEN)
    unread = float("inf") if is_local(options.data or "") else HUB_CHARACTERS
    seen = offered = 0
    distinct: set[bytes] = set()
    for seen, row in enumerate(rows, 1):
        cells = [row.get(name) for name in inputs]
        content = [_content(cell) for cell in cells]
        size = least_tokens * CHARACTERS_PER_TOKEN
        size += sum(min(len(cell), _LONGEST_TEXT) for cell in cells if isinstance(cell, str))
        # A test set's repeats count, as they do in its published figures.
        identity = hashlib.sha256(b"\0".join(content) if held_out_tokens else b"%d" % seen).digest()
        if len(distinct) * LARGEST_HELD_OUT_SHARE < held_out_tokens:
            distinct.add(identity)
        for sample in (pool, reserve):
            sample.offer(Drawn(identity, row), identity, size)
        unread, offered = unread - sum(map(len, content)), offered + size
        if unread <= 0 and offered >= room:
            break
    most = max(1, int(len(distinct) * LARGEST_HELD_OUT_SHARE))
    return Selection(list(pool), list(reserve)[:most], seen)


def _content(cell: Any) -> bytes:
    if isinstance(cell, Path):
        # The same wherever the folder lies.
        return "/".join(cell.parts[-2:]).encode(errors="replace")
    if isinstance(cell, dict) and cell.get("bytes"):
        return bytes(cell["bytes"])
    return str(cell).encode(errors="replace")
