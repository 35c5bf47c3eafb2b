"""Running text from a source, and the passages in which it is sampled."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from ffn_surgery.config import DataOptions
from ffn_surgery.data.columns import text_of, why_blank
from ffn_surgery.data.left_out import EMPTY, REPEAT, LeftOut
from ffn_surgery.data.lines import CHARACTERS_AT_ONCE
from ffn_surgery.data.sampler import Fingerprint
from ffn_surgery.data.sources import open_table

# About 2,000 tokens of English: enough for long windows, too few for one book to fill a sample.
PASSAGE_CHARACTERS = 8192

# Shorter lines, such as a closing brace, repeat by nature.
_SHORTEST_REPEAT = 40
_LINES_REMEMBERED = 1_000_000
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


class Benchmark(NamedTuple):
    """`passages` are the text as a fit would read it. If they are the whole source, they have its
    `fingerprint`.
    """

    text: str
    passages: list[str]
    fingerprint: str | None


def _texts(
    options: DataOptions, tokenizer: Any, left_out: LeftOut, buffer_rows: int = 0
) -> tuple[Iterator[str], bool]:
    """A blank row is counted, but for a blank line of running text."""
    table = open_table(options, left_out=left_out, prose=True, buffer_rows=buffer_rows)
    column = table.columns.text(options.text_column)

    def texts() -> Iterator[str]:
        for row in table.rows:
            if not ((text := text_of(row, column, tokenizer)).strip() or table.lines):
                left_out.rows[why_blank(row, column) or EMPTY] += 1
            yield text

    return texts(), table.lines


def _documents(
    texts: Iterable[str], lines: bool, prefix: str, skips: Counter[str]
) -> Iterator[str]:
    filled = (prefix + text for text in texts if text.strip())
    return _joined_lines(map(str.rstrip, filled), skips) if lines else filled


def documents(
    options: DataOptions, tokenizer: Any, left_out: LeftOut, buffer_rows: int = 0
) -> Iterator[str]:
    """Each row's text. The lines of a text file are running text, so they are joined."""
    texts = _texts(options, tokenizer, left_out, buffer_rows)
    yield from _documents(*texts, options.prefix, left_out.rows)


def benchmark(
    options: DataOptions, tokenizer: Any, characters: int, left_out: LeftOut
) -> Benchmark:
    """The start of the source, joined as published perplexities join WikiText.

    Rows are in order with two newlines between. A line of a file keeps its own newline as well,
    and a blank one is an empty row.
    """
    texts, lines = _texts(options, tokenizer, left_out)
    kept = []
    for text in texts:
        kept.append(text[: characters + CHARACTERS_AT_ONCE])
        if (characters := characters - len(text)) <= 0:
            break
    rows = (options.prefix + text + "\n" * lines if text.strip() else "" for text in kept)
    cut = [p for each in _documents(kept, lines, options.prefix, Counter()) for p in passages(each)]
    read = reduce(Fingerprint.plus, map(str.encode, cut), Fingerprint())
    return Benchmark("\n\n".join(rows), cut, str(read) if characters > 0 else None)


def _joined_lines(lines: Iterable[str], skipped: Counter[str]) -> Iterator[str]:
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


def pieces(text: str) -> Iterator[tuple[str, str]]:
    """For a tokenizer to take one at a time: what leads up to each, and the piece itself.

    They are cut between two words where there are any, since no token spans that.
    """
    start = 0
    while start < len(text):
        limit = start + CHARACTERS_AT_ONCE // 4
        gap = _BETWEEN_WORDS.search(text, limit, start + CHARACTERS_AT_ONCE)
        end = gap.start() if gap else start + CHARACTERS_AT_ONCE
        yield text[max(0, start - 256) : start], text[start:end]
        start = end
