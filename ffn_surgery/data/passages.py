"""Draw a uniform sample of distinct passages from a stream of any size, in bounded memory."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator

# About 2,000 tokens of English: enough for long windows, too few for one book to fill a sample.
PASSAGE_CHARACTERS = 8192

# Shorter lines, such as a closing brace, repeat by nature.
_SHORTEST_REPEAT = 40
_LINES_REMEMBERED = 1_000_000


def join_lines(lines: Iterable[str]) -> Iterator[str]:
    """Join lines into passages. Repeats are dropped, or they would be both fitted and held out."""
    seen: set[int] = set()
    passage: list[str] = []
    size = 0
    for line in lines:
        if len(line) >= _SHORTEST_REPEAT:
            if hash(line) in seen:
                continue
            if len(seen) == _LINES_REMEMBERED:
                seen.clear()
            seen.add(hash(line))
        if passage and size + len(line) > PASSAGE_CHARACTERS:
            yield "\n".join(passage)
            passage, size = [], 0
        passage.append(line)
        size += len(line) + 1
    if passage:
        yield "\n".join(passage)


def passages(document: str) -> Iterator[str]:
    """Cut a long document, before a space where there is one."""
    start = 0
    while len(document) - start > PASSAGE_CHARACTERS:
        limit = start + PASSAGE_CHARACTERS
        space = document.rfind(" ", limit - PASSAGE_CHARACTERS // 8, limit)
        end = space if space > 0 else limit
        yield document[start:end]
        start = end
    yield document[start:]


class Sample:
    """Keeps the passages with the lowest salted hash, until they fill `characters`.

    The result depends on neither the order of the passages nor how often each is repeated.
    """

    def __init__(self, salt: str, characters: int) -> None:
        self._salt, self._room = salt.encode() + b"\0", characters
        self._highest_first: list[tuple[int, str]] = []
        self._members: set[str] = set()

    def offer(self, passage: str) -> None:
        if passage in self._members:
            return
        key = -int.from_bytes(hashlib.sha256(self._salt + passage.encode()).digest()[:8])
        heapq.heappush(self._highest_first, (key, passage))
        self._members.add(passage)
        self._room -= len(passage)
        while self._highest_first and self._room + len(self._highest_first[0][1]) <= 0:
            _, dropped = heapq.heappop(self._highest_first)
            self._members.remove(dropped)
            self._room += len(dropped)

    def __iter__(self) -> Iterator[str]:
        return (passage for _, passage in sorted(self._highest_first, reverse=True))
