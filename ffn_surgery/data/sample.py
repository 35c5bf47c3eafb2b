"""Draw a uniform sample of distinct items from a stream of any size, in bounded memory."""

import hashlib
import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")

# A generous bound: English has about 4, and indented code can have 10.
CHARACTERS_PER_TOKEN = 16
# A hub dataset may be endless, so it is read for only this much more than is needed.
HUB_CHARACTERS = 50_000_000
LARGEST_HELD_OUT_SHARE = 0.1


class Sample(Generic[Item]):
    """Keeps the items with the lowest salted hash, until their sizes fill `room`.

    The result depends on neither the order of the items nor how often each is repeated.
    """

    def __init__(self, salt: str, room: int) -> None:
        self._salt, self._room = salt.encode() + b"\0", room
        self._highest_first: list[tuple[int, int]] = []
        self._members: dict[int, Item] = {}

    def offer(self, item: Item, identity: bytes, size: int) -> None:
        key = -int.from_bytes(hashlib.sha256(self._salt + identity).digest()[:8])
        if key in self._members:
            return
        heapq.heappush(self._highest_first, (key, size))
        self._members[key] = item
        self._room -= size
        while self._highest_first and self._room + self._highest_first[0][1] <= 0:
            dropped, freed = heapq.heappop(self._highest_first)
            del self._members[dropped]
            self._room += freed

    def __iter__(self) -> Iterator[Item]:
        return (self._members[key] for key in sorted(self._members, reverse=True))
