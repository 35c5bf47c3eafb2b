"""Cut running text into passages, the units in which it is sampled."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ffn_surgery.data.left_out import REPEAT

# About 2,000 tokens of English: enough for long windows, too few for one book to fill a sample.
PASSAGE_CHARACTERS = 8192

# Shorter lines, such as a closing brace, repeat by nature.
_SHORTEST_REPEAT = 40
_LINES_REMEMBERED = 1_000_000


def join_lines(lines: Iterable[str], skipped: Counter[str]) -> Iterator[str]:
    """Join lines into passages. Repeats are dropped, or they would be both fitted and held out."""
    seen: set[int] = set()
    passage: list[str] = []
    size = 0
    for line in lines:
        if len(line) >= _SHORTEST_REPEAT:
            if hash(line) in seen:
                skipped[REPEAT] += 1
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
