"""Running text from a source, for causal language models."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from ffn_surgery.config import DataOptions
from ffn_surgery.data.columns import text_of, why_blank
from ffn_surgery.data.deck import Fingerprint
from ffn_surgery.data.left_out import EMPTY, LeftOut
from ffn_surgery.data.passages import join_lines, passages
from ffn_surgery.data.sample import CHARACTERS_AT_ONCE
from ffn_surgery.data.sources import open_table


class Benchmark(NamedTuple):
    """`passages` are the text as a fit would read it. If they are the whole source, they have its
    `fingerprint`.
    """

    text: str
    passages: list[str]
    fingerprint: str | None


def _texts(options: DataOptions, tokenizer: Any, left_out: LeftOut) -> tuple[Iterator[str], bool]:
    """A blank row is counted, but for a blank line of running text."""
    table = open_table(options, left_out=left_out, prose=True)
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
    return join_lines(map(str.rstrip, filled), skips) if lines else filled


def documents(options: DataOptions, tokenizer: Any, left_out: LeftOut) -> Iterator[str]:
    """Each row's text. The lines of a text file are running text, so they are joined."""
    yield from _documents(*_texts(options, tokenizer, left_out), options.prefix, left_out.rows)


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
