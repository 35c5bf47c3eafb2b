"""Running text from a source, for causal language models."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ffn_surgery.config import DataOptions
from ffn_surgery.data.columns import text_of
from ffn_surgery.data.passages import join_lines
from ffn_surgery.data.sample import CHARACTERS_AT_ONCE
from ffn_surgery.data.sources import open_table

EMPTY = "it is empty"


def _texts(options: DataOptions, tokenizer: Any) -> tuple[Iterator[str], bool]:
    table = open_table(options)
    column = table.columns.text(options.text_column)
    return (text_of(row, column, tokenizer) for row in table.rows), table.lines


def documents(options: DataOptions, tokenizer: Any, skipped: Counter[str]) -> Iterator[str]:
    """Each row's text. The lines of a text file are running text, so they are joined."""
    texts, lines = _texts(options, tokenizer)
    if lines:
        yield from join_lines(options.prefix + line.rstrip() for line in texts if line.strip())
        return
    for text in texts:
        if text.strip():
            yield options.prefix + text
        else:
            skipped[EMPTY] += 1


def benchmark_text(options: DataOptions, tokenizer: Any, characters: int) -> str:
    """The start of the source, joined as published perplexities join WikiText.

    Rows are in order with two newlines between. A line of a file keeps its own newline as well,
    and a blank one is an empty row.
    """
    texts, lines = _texts(options, tokenizer)
    rows = []
    for text in texts:
        text = text[: characters + CHARACTERS_AT_ONCE]
        rows.append(options.prefix + text + "\n" * lines if text.strip() else "")
        if (characters := characters - len(text)) <= 0:
            break
    return "\n\n".join(rows)
