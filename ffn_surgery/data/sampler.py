"""A source's distinct rows in a random order that follows from a seed, and some to hold out.

A local source is shuffled whole. One on the hub may be endless, so it is shuffled a stretch at a
time, and a stretch is read only when it is needed. The rows wait on disk.
"""

import hashlib
import heapq
import pickle
import random
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.data.files import Row
from ffn_surgery.errors import writing

STRETCH_BYTES = 50_000_000
# Further passes over a longer source go over its last stretches, so the disk need not hold it all.
STRETCHES_KEPT = 20
# A generous bound: English has about 4, and indented code can have 10.
CHARACTERS_PER_TOKEN = 16


class Drawn(NamedTuple):
    """Rows with the same `identity` have the same inputs. Only one to train on has a `place`."""

    identity: bytes
    row: Row
    place: int = -1
    epoch: int = 0


class Candidate(NamedTuple):
    """`key` decides its order, `size` is in characters, and `content` is all of it."""

    drawn: Drawn
    key: bytes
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


class Reservoir[Item]:
    """Keeps the items with the lowest salted hash, until their sizes fill `room`.

    The result depends on neither the order of the items nor how often each is repeated. What is
    kept of an item is `keep(item)`.
    """

    def __init__(self, salt: str, room: int, keep: Callable[[Any], Item] = lambda x: x) -> None:
        self._salt, self._room, self._keep = salt.encode() + b"\0", room, keep
        self._highest_first: list[tuple[int, int]] = []
        self._members: dict[int, Item] = {}
        self._repeats: Counter[int] = Counter()

    @property
    def repeats(self) -> int:
        """How often its members came again."""
        return self._repeats.total()

    def offer(self, item: Any, identity: bytes, size: int) -> None:
        key = -int.from_bytes(hashlib.sha256(self._salt + identity).digest()[:8])
        too_high = self._room <= 0 and not (self._members and key > self._highest_first[0][0])
        if key in self._members:
            self._repeats[key] += 1
            return
        if too_high:
            return
        heapq.heappush(self._highest_first, (key, size))
        self._members[key] = self._keep(item)
        self._room -= size
        while self._highest_first and self._room + self._highest_first[0][1] <= 0:
            dropped, freed = heapq.heappop(self._highest_first)
            del self._members[dropped], self._repeats[dropped]
            self._room += freed

    def __iter__(self) -> Iterator[Item]:
        return (self._members[key] for key in sorted(self._members, reverse=True))


class _Spool:
    """The file has no name, and only the process that wrote it reads it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._size = folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, drawn: Drawn) -> int:
        data, offset = pickle.dumps(drawn[:2]), self._size
        data = len(data).to_bytes(8) + data
        with writing(self._folder):
            self._file.seek(offset)
            while self._size < offset + len(data):
                self._size += self._file.write(data[self._size - offset :])
        return offset

    def get(self, offset: int) -> Drawn:
        self._file.seek(offset)
        return Drawn(*pickle.loads(self._file.read(int.from_bytes(self._file.read(8)))))


class Stretch(NamedTuple):
    start: int
    end: int
    read: Fingerprint
    is_last: bool
    repeats: int


class Sampler:
    """Keeps rows for `tokens` in all, and reads on until it has `at_first`, or to a local end.

    Which are `reserved` depends on no salt, so what `convert` fitted on cannot later flatter a
    model in `recover`.
    """

    def __init__(
        self,
        candidates: Iterable[Candidate],
        salt: str,
        tokens: int,
        at_first: float,
        passes: float = 1,
        folder: Path | None = None,
    ) -> None:
        self._candidates, self._salt, self._passes = iter(candidates), salt, passes
        self._tokens, self._at_first, self._folder = tokens, at_first, folder
        self._stretches: list[tuple[Stretch, list[int], _Spool]] = []
        self._order: tuple[int, list[int]] = 0, []
        # No place before this one will be asked for again.
        self.floor = 0

    def begin(self, reserved_tokens: int) -> Stretch:
        spool = self._reserve_spool = _Spool(self._folder)
        reserve = Reservoir("held out", reserved_tokens * CHARACTERS_PER_TOKEN, spool.put)
        first = self._read(0, Fingerprint(), reserve)
        self.reserve = list(reserve)
        return first

    def reserved(self) -> Iterator[Drawn]:
        yield from map(self._reserve_spool.get, self.reserve)

    def rows(self, places: Iterable[int]) -> Iterator[Drawn]:
        """Until the last pass ends. Each pass has an order of its own."""
        for place in places:
            epoch, index = 0, place
            if place >= (end := self._holding(place)[0].end):
                if not end or place >= end * self._passes:
                    return
                kept = range(self._stretches[-STRETCHES_KEPT:][0][0].start, end)
                epoch, index = divmod(place - kept.start, len(kept))
                if self._order[0] != epoch:
                    rng = random.Random(f"{self._salt} {epoch}")
                    self._order = epoch, rng.sample(kept, len(kept))
                index = self._order[1][index]
            stretch, offsets, spool = self._holding(index)
            yield spool.get(offsets[index - stretch.start])._replace(place=place, epoch=epoch)

    def progress(self, taken: int) -> tuple[float, Fingerprint]:
        """The share of all the passes that these many rows are (0 if their end is not yet in
        sight), and what was read to get them.
        """
        stretch = self._holding(taken - 1)[0]
        return stretch.is_last * taken / (max(1, stretch.end) * self._passes), stretch.read

    def _holding(self, place: int) -> tuple[Stretch, list[int], _Spool]:
        while place >= (last := self._stretches[-1][0]).end and not last.is_last:
            spare = len(self._stretches) - STRETCHES_KEPT * (self._passes > 1)
            while spare > 0 and self._stretches[0][0].end < self.floor:
                self._stretches, spare = self._stretches[1:], spare - 1
            self._read(last.end, last.read, Reservoir("", 0))
        return next((each for each in self._stretches if place < each[0].end), self._stretches[-1])

    def _read(self, start: int, before: Fingerprint, reserve: Reservoir[int]) -> Stretch:
        spool, read, is_last = _Spool(self._folder), before, True
        pool = Reservoir(self._salt, self._tokens * CHARACTERS_PER_TOKEN, spool.put)
        lacking = self._at_first * CHARACTERS_PER_TOKEN
        for each in self._candidates:
            if lacking <= 0 and read.size - before.size >= STRETCH_BYTES:
                self._candidates, is_last = chain([each], self._candidates), False
                break
            for sample in (pool, reserve):
                sample.offer(each.drawn, each.key, each.size)
            read, lacking = read.plus(each.content), lacking - each.size
        stretch = Stretch(start, start + len(offsets := list(pool)), read, is_last, pool.repeats)
        self._stretches.append((stretch, offsets, spool))
        return stretch
