"""Encode just enough of a selection of rows to fill a budget of tokens."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ffn_surgery.data.columns import why_blank
from ffn_surgery.data.files import Row
from ffn_surgery.data.history import cell_digest
from ffn_surgery.data.left_out import REPEAT
from ffn_surgery.data.media import Unusable
from ffn_surgery.data.selection import Drawn
from ffn_surgery.errors import explained
from ffn_surgery.tasks.examples import Example
from ffn_surgery.tasks.long_rows import PARTS

CANNOT_ENCODE = "Cannot encode a row", "Check that the data is of the model's kind."

# Given a row's digests, the reason not to take it, if there is one.
type Objection = Callable[[Sequence[int]], str | None]


@dataclass
class Drawing:
    """Keeps count of the rows that it could not use whole. `inputs` names the input columns.

    If it is given a set of `files`, a copy of one that it has taken is skipped.
    """

    encode: Callable[[Row], list[Example]]
    inputs: Sequence[str]
    skipped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    used: set[bytes] = field(default_factory=set)
    files: set[tuple[int, ...]] | None = None

    def without_blanks(self, rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
        """Dropped before the sample is drawn, so that they cannot change it."""
        for row in rows:
            if reason := next(filter(None, (why_blank(row, column) for column in columns)), None):
                self.skipped[reason] += 1
            else:
                yield row

    def digests(self, row: Row) -> tuple[int, ...]:
        """Of its inputs, or of those of the rows that were joined to make it."""
        try:
            parts = row.get(PARTS, [row])
            return tuple(cell_digest(part.get(name)) for part in parts for name in self.inputs)
        except OSError:
            return ()

    def take(
        self, candidates: Iterable[Drawn], tokens: float, objection: Objection = lambda _: None
    ) -> list[Example]:
        """No row is taken twice, in this call or across calls."""
        examples: list[Example] = []
        remaining = iter(candidates)
        while tokens > 0 and (drawn := next(remaining, None)):
            identity, row = drawn
            if identity in self.used:
                continue
            self.used.add(identity)
            with explained(*CANNOT_ENCODE):
                try:
                    encoded = self._examples(row, objection)
                except Unusable as reason:
                    self.skipped[str(reason)] += 1
                    continue
            self.truncated += any(example.truncated for example in encoded)
            tokens -= sum(example.tokens for example in encoded)
            examples += encoded
        return examples

    def _examples(self, row: Row, objection: Objection) -> list[Example]:
        digests = self.digests(row)
        if digests and self.files is not None and any(isinstance(c, Path) for c in row.values()):
            if digests in self.files:
                raise Unusable(REPEAT)
            self.files.add(digests)
        if digests and (reason := objection(digests)):
            raise Unusable(reason)
        return [replace(example, digests=digests) for example in self.encode(row)]

    def make_up(self, rows: Iterable[Mapping[str, Any]], tokens: float) -> list[Example]:
        """Examples from rows that the data does not hold, so they are not counted."""
        made = (Drawn(b"%d" % index, dict(row)) for index, row in enumerate(rows))
        return Drawing(self.encode, self.inputs).take(made, tokens)
