"""The lines of a text file, and the rows of a JSON file.

`datasets` reads JSON with Arrow, which fails on a row of over a megabyte.
"""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fsspec
from pydantic_core import from_json

from ffn_surgery.errors import SurgeryError

# In characters. What is read in one piece takes a few times its size in memory.
LONGEST_ROW = 1 << 28
_ONE_TO_A_LINE = "Write JSON Lines: one object to a line."


def lines(path: Path) -> Iterator[str]:
    """Each ends in a plain newline, unless it is the last."""
    compression = fsspec.utils.infer_compression(path.name.lower())
    files = fsspec.filesystem("file")
    with files.open(str(path), "rt", compression=compression, encoding="utf-8-sig") as file:
        while line := file.readline(LONGEST_ROW + 1):
            if len(line) > LONGEST_ROW:
                raise SurgeryError(
                    f"{path} has a line of over {LONGEST_ROW:,} characters.",
                    "Put each document or row on a line of its own.",
                )
            yield line


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    """From one object to a line, or from one array of rows or one object of columns."""
    filled = ((number, line) for number, line in enumerate(lines(path), 1) if line.strip())
    if not (head := list(islice(filled, 2))):
        return
    opening, values = head[0][1].strip(), _of_document(path)
    if len(head) > 1 and opening.startswith("{") and opening.endswith("}"):
        values = (_parsed(line, f"Line {n} of {path}") for n, line in chain(head, filled))
    for value in values:
        if not isinstance(value, dict | str):
            raise SurgeryError(
                f"{path} has {str(value)[:40]} where a row should be.", _ONE_TO_A_LINE
            )
        yield value if isinstance(value, dict) else {"text": value}


def _of_document(path: Path) -> Iterator[Any]:
    kept, room = [], LONGEST_ROW
    for part in lines(path):
        if (room := room - len(part)) < 0:
            raise SurgeryError(
                f"{path} is one JSON value of over {LONGEST_ROW:,} characters.", _ONE_TO_A_LINE
            )
        kept.append(part)
    document = _parsed("".join(kept), str(path))
    is_json_lines = ".json" not in map(str.lower, path.suffixes)
    columns = document.values() if isinstance(document, dict) and not is_json_lines else [None]
    if all(isinstance(each, list) for each in columns):
        rows = zip(*document.values(), strict=True)
        document = [dict(zip(document, row, strict=True)) for row in rows]
    yield from document if isinstance(document, list) else [document]


def _parsed(text: str, place: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise SurgeryError(f"{place} is not valid JSON: {error}.", _ONE_TO_A_LINE) from None
