"""Draw a uniform sample of distinct items from a stream of any size, in bounded memory."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

# A generous bound: English has about 4, and indented code can have 10.
CHARACTERS_PER_TOKEN = 16
# A tokenizer takes about a hundred bytes for each character, so it is given no more of one row.
CHARACTERS_AT_ONCE = 1 << 18
LARGEST_HELD_OUT_SHARE = 0.1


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
