"""Draw the rows to fit on and the rows to hold out, for models that take a row at a time."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.config import DataOptions
from ffn_surgery.data.deck import Card, Deal, Deck
from ffn_surgery.data.files import Row
from ffn_surgery.data.sample import CHARACTERS_PER_TOKEN, LARGEST_HELD_OUT_SHARE

# A longer text may be truncated, so it is not counted on for more.
_LONGEST_TEXT = 1024


class Drawn(NamedTuple):
    """Rows with the same `identity` have the same inputs."""

    identity: bytes
    row: Row


def select_rows(
    rows: Iterable[Row],
    inputs: Sequence[str],
    target: str | None,
    options: DataOptions,
    deal: Deal,
    least_tokens: int,
) -> Deck[Drawn]:
    """`inputs` names the columns that make two rows the same, when anything is held out.

    A row gives at least `least_tokens` besides its text. The deck's rows and its reserve are each
    more than are needed, and may overlap.
    """
    held_out_tokens = deal.held_out_tokens
    distinct: set[bytes] = set()
    first_holders: dict[int, int] = {}

    def disambiguation(cell: Any) -> bytes | None:
        """The whole path of a file whose short name another has. The first keeps its short name,
        since that decides which rows were held out of a model that is already converted.
        """
        if not isinstance(cell, Path):
            return None
        if first_holders.setdefault(hash(_content(cell)), hash(cell)) == hash(cell):
            return None
        return os.fsencode(os.path.relpath(cell, options.data))

    def cards() -> Iterator[Card]:
        for seen, row in enumerate(rows, 1):
            cells = [row.get(name) for name in inputs]
            content = b"\0".join(map(_content, cells))
            whole = b"\0".join([content, *filter(None, map(disambiguation, cells))])
            size = least_tokens * CHARACTERS_PER_TOKEN
            size += sum(min(len(cell), _LONGEST_TEXT) for cell in cells if isinstance(cell, str))
            # A test set's repeats count, as they do in its published figures.
            identity = hashlib.sha256(whole if held_out_tokens else b"%d" % seen).digest()
            if len(distinct) * LARGEST_HELD_OUT_SHARE < deal.reserved_tokens:
                distinct.add(identity)
            files = [c.stat().st_size for c in cells if isinstance(c, Path) and c.is_file()]
            rest = _content([row.get(target or ""), *files])
            yield Card(Drawn(identity, row), identity, size, content + rest)

    deck: Deck[Drawn] = Deck(cards(), options, deal, options.tokens + held_out_tokens)
    del deck.reserve[max(1, int(deal.team.first(distinct.__len__) * LARGEST_HELD_OUT_SHARE)) :]
    return deck


def _content(cell: Any) -> bytes:
    if isinstance(cell, Path):
        # The same wherever the folder lies.
        return "/".join(cell.parts[-2:]).encode(errors="replace")
    if isinstance(cell, dict) and cell.get("bytes"):
        return bytes(cell["bytes"])
    return str(cell).encode(errors="replace")
