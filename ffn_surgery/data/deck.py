"""A source's distinct items in a random order that follows from a seed, and some to hold out.

A local source is shuffled whole. One on the hub may be endless, so it is shuffled a stretch at a
time, and a stretch is read only when it is needed. Only the first process of a team reads.
"""

import pickle
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.config import DataOptions
from ffn_surgery.data.history import History
from ffn_surgery.data.sample import CHARACTERS_PER_TOKEN, Reservoir
from ffn_surgery.data.sources import is_local
from ffn_surgery.errors import explained
from ffn_surgery.team import SOLO, Team

STRETCH_BYTES = 50_000_000
ITEMS_AT_ONCE = 256


class Card(NamedTuple):
    """Cards of one `identity` are repeats. `size` is in characters, and `content` is all of it."""

    item: Any
    identity: bytes
    size: int
    content: bytes


class Fingerprint(NamedTuple):
    """Of all that was read, in whatever order."""

    items: int = 0
    size: int = 0
    checksum: int = 0

    def plus(self, content: bytes) -> "Fingerprint":
        checksum = (self.checksum + zlib.crc32(content)) % 2**32
        return Fingerprint(self.items + 1, self.size + len(content), checksum)

    def __str__(self) -> str:
        return f"{self.items:,} rows or passages of {self.size:,} bytes ({self.checksum:08x})"


@dataclass(frozen=True)
class Deal:
    """Each `purpose` has its own order, and `tokens` are wanted first.

    With a `folder`, items wait in a file there.
    """

    purpose: str
    tokens: int
    held_out_tokens: int
    team: Team = SOLO
    folder: Path | None = None
    history: History = field(default_factory=History)

    @property
    def reserved_tokens(self) -> int:
        """What an earlier stage held out stays out of training."""
        return self.held_out_tokens and max(self.held_out_tokens, self.history.most_held_out)


class _Spool:
    """The file has no name, and only the process that wrote it reads it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._size = folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0) if folder else None  # noqa: SIM115
        if self._file:
            weakref.finalize(self, self._file.close)

    def put(self, item: Any) -> Any:
        if self._file is None:
            return item
        data, offset = pickle.dumps(item), self._size
        with explained(f"Cannot write to {self._folder}", "Free some space, and run this again."):
            self._file.seek(offset)
            while self._size < offset + len(data):
                self._size += self._file.write(data[self._size - offset :])
        return offset, len(data)

    def get(self, ticket: Any) -> Any:
        if self._file is None:
            return ticket
        self._file.seek(ticket[0])
        return pickle.loads(self._file.read(ticket[1]))


class _Stretch(NamedTuple):
    start: int
    tickets: list[Any]
    spool: _Spool
    read: Fingerprint
    is_last: bool
    repeats: int

    @property
    def end(self) -> int:
        return self.start + len(self.tickets)


class Deck[Item]:
    """Holds enough items for `tokens` in all. Which are in `reserve` depends on neither the seed
    nor the purpose, so what `convert` fitted on cannot later flatter a model in `recover`.
    """

    def __init__(
        self, cards: Iterable[Card], options: DataOptions, deal: Deal, tokens: int
    ) -> None:
        self._cards, self._deal, self._tokens = iter(cards), deal, tokens
        self._salt, self._is_local = f"{deal.purpose} {options.seed}", is_local(options.data or "")
        self._latest: list[_Stretch] = []

        def begin() -> tuple[list[Item], int, Fingerprint, int]:
            reserve: Reservoir[Item] = Reservoir(
                "held out", deal.reserved_tokens * CHARACTERS_PER_TOKEN
            )
            first = self._read(0, Fingerprint(), reserve)
            return list(reserve), first.end, first.read, first.repeats

        self.reserve, self.first_stretch, self.first_read, self.repeats = deal.team.first(begin)

    def items(self, start: int, most: int) -> list[Item]:
        """Fewer only where the deck ends. Places may be skipped, but hardly gone back to."""

        def fetch() -> list[Item]:
            found = []
            for place in range(start, start + most):
                if place >= (stretch := self._holding(place)).end:
                    break
                found.append(stretch.spool.get(stretch.tickets[place - stretch.start]))
            return found

        return self._deal.team.first(fetch)

    def starting_at(self, start: int) -> Iterator[Item]:
        for place in count(start, ITEMS_AT_ONCE):
            if not (items := self.items(place, ITEMS_AT_ONCE)):
                return
            yield from items

    def account(self, taken: int) -> tuple[float, Fingerprint]:
        """The share of the deck that these many items are (0 if its end is not yet in sight), and
        what was read to get them.
        """

        def look() -> tuple[float, Fingerprint]:
            stretch = self._holding(taken - 1)
            return stretch.is_last * taken / max(1, stretch.end), stretch.read

        return self._deal.team.first(look)

    def _holding(self, place: int) -> _Stretch:
        # Readers look ahead, so a stretch is let go only when it lies well behind them.
        lead = ITEMS_AT_ONCE * self._deal.team.size
        while place >= (last := self._latest[-1]).end and not last.is_last:
            self._latest = [each for each in self._latest if each.end >= place - lead]
            self._read(last.end, last.read, Reservoir("", 0))
        return next((each for each in self._latest if place < each.end), last)

    def _read(self, start: int, before: Fingerprint, reserve: Reservoir[Item]) -> _Stretch:
        deal, spool, read = self._deal, _Spool(self._deal.folder), before
        pool: Reservoir[Any] = Reservoir(self._salt, self._tokens * CHARACTERS_PER_TOKEN, spool.put)
        lacking, is_last = (deal.tokens + deal.held_out_tokens) * CHARACTERS_PER_TOKEN, True
        for card in self._cards:
            if not self._is_local and lacking <= 0 and read.size - before.size >= STRETCH_BYTES:
                self._cards, is_last = chain([card], self._cards), False
                break
            for sample in (pool, reserve):
                sample.offer(card.item, card.identity, card.size)
            read, lacking = read.plus(card.content), lacking - card.size
        self._latest.append(_Stretch(start, list(pool), spool, read, is_last, pool.repeats))
        return self._latest[-1]
