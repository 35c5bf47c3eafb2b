"""The batches of each step. They follow from the seed and the step, whoever reads them."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import Any, NamedTuple

from pydantic import Field

from ffn_surgery.data.deck import Fingerprint
from ffn_surgery.data.history import UsedRows
from ffn_surgery.errors import SurgeryError
from ffn_surgery.surgery.site import Record
from ffn_surgery.tasks.batch import Batch, Corpus, count_tokens


class Cursor(Record):
    """`batches` of the round are used. It began at `start` in the deck, with the run `begun_at`.

    The counts of rows are of the rounds between the first and this. `read` tells the data from any
    other.
    """

    round: int = 0
    start: int = 0
    begun_at: float = 0.0
    batches: int = 0
    skipped_rows: dict[str, int] = Field(default_factory=dict)
    truncated_rows: int = 0
    read: Fingerprint | None = None


class Step(NamedTuple):
    """Once it is taken, the run is this far `done`, and goes on from `cursor`."""

    batches: list[Batch]
    done: float
    cursor: Cursor


class Feed:
    """`with_original(work)` does work that may need the original to write text."""

    def __init__(
        self,
        first: Corpus,
        tokens: int,
        round_tokens: int,
        cursor: Cursor,
        with_original: Callable[[Callable[[], Corpus]], Corpus],
    ) -> None:
        self._first, self._tokens, self._round_tokens = first, tokens, round_tokens
        self._with_original, self._cursor = with_original, cursor
        self._enter(cursor)
        if cursor.read and cursor.read != self._cursor.read:
            raise SurgeryError(
                f"The data is not what this run began with.\n  then: {cursor.read}\n"
                f"  now:  {self._cursor.read}",
                "Give the same data to resume, or another OUT to start afresh.",
            )

    @property
    def cursor(self) -> Cursor:
        return self._cursor

    @property
    def expected_tokens(self) -> int:
        """Judged by the round in hand. It is less than the budget if the data is."""
        return round(count_tokens(self._round.train) / (self._ends_at - self._cursor.begun_at))

    def account(self) -> dict[str, Any]:
        """The fields that a report gives its data."""
        skipped, truncated = self._rows_since_the_first()
        return self._first.account() | {
            "skipped_rows": dict(skipped + Counter(self._first.skipped_rows)),
            "truncated_rows": truncated + self._first.truncated_rows,
        }

    def steps(
        self, batches_each: int, note: Callable[[UsedRows], None] = lambda rows: None
    ) -> Iterator[Step]:
        """`note` is told each round's rows before any of them is trained on."""
        batches = self._batches(note)
        while group := list(islice(batches, batches_each)):
            yield Step([batch for batch, _ in group], group[-1][1], self._cursor)

    def _batches(self, note: Callable[[UsedRows], None]) -> Iterator[tuple[Batch, float]]:
        while True:
            note(self._round.rows)
            train, begun_at, used = self._round.train, self._cursor.begun_at, self._cursor.batches
            left = [*accumulate((batch.tokens for batch in reversed(train)), initial=0)][::-1]
            for index in range(used, len(train)):
                self._cursor = self._cursor.model_copy(update={"batches": index + 1})
                share_left = left[index + 1] / left[0]
                yield train[index], self._ends_at - (self._ends_at - begun_at) * share_left
            if self._ends_at == 1:
                return
            skipped, truncated = self._rows_since_the_first()
            self._enter(
                Cursor(
                    round=self._cursor.round + 1,
                    start=self._round.taken,
                    begun_at=self._ends_at,
                    skipped_rows=skipped,
                    truncated_rows=truncated,
                )
            )

    def _rows_since_the_first(self) -> tuple[Counter[str], int]:
        if not self._cursor.round:
            return Counter(), 0
        skipped = Counter(self._cursor.skipped_rows) + Counter(self._round.skipped_rows)
        return skipped, self._cursor.truncated_rows + self._round.truncated_rows

    def _enter(self, cursor: Cursor) -> None:
        first, before = self._first, cursor.round * self._round_tokens
        tokens = min(self._round_tokens, self._tokens - before)
        self._round = first
        if cursor.round and (later := first.later):
            self._round = self._with_original(lambda: later(cursor.round, cursor.start, tokens))
        # Text that the original writes has no end, and no fingerprint but the original's own.
        share, read = first.deck.account(self._round.taken) if first.deck else (0.0, Fingerprint())
        self._ends_at = min(1.0, max(share, (before + tokens) / self._tokens))
        self._cursor = cursor.model_copy(update={"read": read})
