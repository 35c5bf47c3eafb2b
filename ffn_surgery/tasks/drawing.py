"""Encode just enough of a selection of rows to fill a budget of tokens."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ffn_surgery.data.documents import EMPTY
from ffn_surgery.data.files import Row
from ffn_surgery.data.media import Unusable
from ffn_surgery.data.selection import Drawn
from ffn_surgery.errors import explained
from ffn_surgery.tasks.examples import Example

CANNOT_ENCODE = "Cannot encode a row", "Check that the data is of the model's kind."


@dataclass
class Drawing:
    """Keeps count of the rows that it could not use whole."""

    encode: Callable[[Row], list[Example]]
    skipped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    used: set[bytes] = field(default_factory=set)

    def without_blanks(self, rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
        """Dropped before the sample is drawn, so that they cannot change it."""
        for row in rows:
            if all(str(row.get(column) or "").strip() for column in columns):
                yield row
            else:
                self.skipped[EMPTY] += 1

    def take(self, candidates: Iterable[Drawn], tokens: float) -> list[Example]:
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
                    encoded = self.encode(row)
                except Unusable as reason:
                    self.skipped[str(reason)] += 1
                    continue
            self.truncated += any(example.truncated for example in encoded)
            tokens -= sum(example.tokens for example in encoded)
            examples += encoded
        return examples

    def make_up(self, rows: Iterable[Mapping[str, Any]], tokens: float) -> list[Example]:
        """Examples from rows that the data does not hold, so they are not counted."""
        made = (Drawn(b"%d" % index, dict(row)) for index, row in enumerate(rows))
        return Drawing(self.encode).take(made, tokens)
