"""The rows that a model's earlier stages were fitted on, and those that they held out.

A row is known by digests of what it holds, so another name, order or format does not hide it.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Shorter lines, such as a heading or a closing brace, are shared by unrelated texts.
_SHORTEST_LINE = 20


def cell_digest(cell: Any) -> int:
    """Spacing does not count. A picture or a clip is its bytes, in a file or in a table."""
    if isinstance(cell, Path):
        with cell.open("rb") as file:
            hashed = hashlib.file_digest(file, "sha256")
    elif isinstance(cell, dict) and cell.get("bytes"):
        hashed = hashlib.sha256(cell["bytes"])
    else:
        text = " ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
        hashed = hashlib.sha256(" ".join(text.split()).encode(errors="replace"))
    return int.from_bytes(hashed.digest()[:8], signed=True)


def telling_lines(passage: str) -> list[str]:
    """Running text is known by its lines, since other readings group them otherwise."""
    return [line for line in passage.split("\n") if len(line.strip()) >= _SHORTEST_LINE] or [
        passage
    ]


class Digests:
    """A set, in eight bytes a member."""

    def __init__(self, members: Iterable[int] | np.ndarray = ()) -> None:
        array = members if isinstance(members, np.ndarray) else np.fromiter(members, np.int64)
        self.array = np.unique(array)

    def __contains__(self, digest: int) -> bool:
        at = self.array.searchsorted(digest)
        return bool(at < len(self.array) and self.array[at] == digest)


@dataclass(frozen=True)
class UsedRows:
    fitted: Digests = field(default_factory=Digests)
    held_out: Digests = field(default_factory=Digests)

    @classmethod
    def joined(cls, parts: Sequence["UsedRows"]) -> "UsedRows":
        arrays = zip(*((part.fitted.array, part.held_out.array) for part in parts), strict=True)
        return cls(*(Digests(np.concatenate(each)) for each in arrays))

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.fitted.array.tobytes() + self.held_out.array.tobytes())


class Earlier(NamedTuple):
    """One source that a stage read. Its `rows` are None if their record is not at hand."""

    fingerprint: str | None
    held_out_tokens: int
    rows: UsedRows | None


@dataclass(frozen=True)
class History:
    stages: Sequence[Earlier] = ()

    @property
    def is_whole(self) -> bool:
        return all(stage.rows for stage in self.stages)

    @property
    def most_held_out(self) -> int:
        return max((stage.held_out_tokens for stage in self.stages), default=0)

    def held_out_tokens(self, fingerprint: str, wanted: int) -> tuple[int, int]:
        """How many tokens to measure on, and how many to keep from training.

        Every stage holds out a start of one order of the rows. So of the same data, the shortest
        start was never fitted, and the longest has all that was ever held out.
        """
        amounts = [s.held_out_tokens for s in self.stages if s.fingerprint == fingerprint]
        # What later stages held out beyond the first one's start lies scattered, and is on record.
        kept = amounts[:1] if self.knows_rows_of(fingerprint) else amounts
        return min([wanted, *amounts]), max(kept, default=0)

    def knows_rows_of(self, fingerprint: str) -> bool:
        """Then more can be measured than that start: any row that was not fitted."""
        return all(stage.rows for stage in self.stages if stage.fingerprint == fingerprint)

    def plus(self, stages: Iterable[Earlier]) -> "History":
        return History([*self.stages, *stages])

    def of_other_data(self, fingerprint: str) -> "History":
        return History([stage for stage in self.stages if stage.fingerprint != fingerprint])

    def fitted(self, digests: Sequence[int]) -> bool:
        """Whether one stage was fitted on all of a row's cells."""
        return any(all(each in s.rows.fitted for each in digests) for s in self.stages if s.rows)

    def held_out(self, digests: Sequence[int]) -> bool:
        return any(all(each in s.rows.held_out for each in digests) for s in self.stages if s.rows)

    def fitted_row(self, digests: Sequence[int]) -> bool:
        """A pair that a stage held out was not fitted by it, even if each of its texts was."""
        alone = (History([stage]) for stage in self.stages)
        return any(stage.fitted(digests) and not stage.held_out(digests) for stage in alone)

    def fitted_share(self, passages: Iterable[str]) -> float:
        """Of running text, by its characters."""
        lines = [line for passage in passages if passage.strip() for line in telling_lines(passage)]
        fitted = sum(len(line) for line in lines if self.fitted([cell_digest(line)]))
        return fitted / max(1, sum(map(len, lines)))

    def unfitted_part(self, passage: str) -> str:
        return self._lines(passage, lambda line: not self.fitted(line))

    def trainable_part(self, passage: str) -> str:
        return self._lines(passage, lambda line: not self.held_out(line))

    def fitted_part(self, passage: str) -> str:
        """Which may be trained on again, though the rest of the passage is held out."""
        return self._lines(passage, self.fitted_row) if self._has_rows else ""

    @property
    def _has_rows(self) -> bool:
        return any(stage.rows for stage in self.stages)

    def _lines(self, passage: str, keeps: Callable[[Sequence[int]], bool]) -> str:
        if not self._has_rows:
            return passage
        lines = telling_lines(passage)
        kept = [line for line in lines if keeps([cell_digest(line)])]
        return passage if len(kept) == len(lines) else "\n".join(kept)
