"""The lines of a text file, in whatever encoding and compression it was saved."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from ffn_surgery.errors import SurgeryError
from ffn_surgery.runtime.progress import log

# In characters. What is read in one piece takes a few times its size in memory.
LONGEST_ROW = 1 << 28
ROWS_TO_JUDGE_BY, _CHARACTERS_TO_JUDGE_BY = 200, 1 << 20
# A tokenizer takes about a hundred bytes for each character, so it is given no more of one row.
CHARACTERS_AT_ONCE = 1 << 18
# By name, since a checkout also runs on Python 3.12, which has no zstd.
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}

_WESTERN = "Windows-1252"
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", _WESTERN
_BLOCK_BYTES, _BLOCKS_SEARCHED = 1 << 16, 1024
# Any bytes decode as Windows-1252. These are of another script, or of UTF-8 that is damaged.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{5}|\xc3[\xa0-\xbf]|\xe2\x80")
_SAVE_AS_UTF8 = "Save it as UTF-8."


def lines(path: Path) -> Iterator[str]:
    """Each ends in a plain newline, unless it is the last."""
    status = path.stat()
    encoding = _encoding(path.absolute(), status.st_size, status.st_ctime_ns)
    try:
        with _open(path, "rt", encoding=encoding) as file:
            while line := file.readline(LONGEST_ROW + 1):
                if len(line) > LONGEST_ROW:
                    raise SurgeryError(
                        f"{path} has a line of over {LONGEST_ROW:,} characters.",
                        "Put each document or row on a line of its own.",
                    )
                yield line
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        raise SurgeryError(
            f"{path} is not {encoding} throughout: see {near!r}.", _SAVE_AS_UTF8
        ) from None


def first_rows[Item](rows: Iterable[Item]) -> list[Item]:
    """Enough to judge a source by. Of very long ones, that is only a few."""
    head, room = [], _CHARACTERS_TO_JUDGE_BY
    for row in islice(rows, ROWS_TO_JUDGE_BY):
        head.append(row)
        if (room := room - len(repr(row))) < 0 and len(head) >= 8:
            break
    return head


def table_lines(path: Path) -> Iterator[str]:
    """Tables that were joined have a byte-order mark at each seam."""
    return (line.removeprefix("\ufeff") for line in lines(path))


def _open(path: Path, mode: str, **settings: Any) -> IO[Any]:
    return import_module(COMPRESSED.get(path.suffix.lower(), "io")).open(path, mode, **settings)


@lru_cache(maxsize=1)
def _encoding(path: Path, *state: int) -> str:
    """ASCII tells nothing, so the library is shown the first stretch that has anything else."""
    with _open(path, "rb") as file:
        blocks = islice(iter(partial(file.read, _BLOCK_BYTES), b""), _BLOCKS_SEARCHED)
        sample = next((b + file.read(4) for b in blocks if not b.isascii() or b"\0" in b), b"")
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    if not (encoding := found["encoding"]) or (
        encoding == _WESTERN and _NOT_WESTERN.search(sample)
    ):
        raise SurgeryError(f"{path} is not text in UTF-8, UTF-16 or {_WESTERN}.", _SAVE_AS_UTF8)
    if encoding == _WESTERN:
        log(f"{path.name} is not UTF-8, so it is read as {_WESTERN}.")
    return encoding
