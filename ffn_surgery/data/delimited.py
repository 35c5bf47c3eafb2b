"""CSV and TSV as spreadsheets and research tools write them."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.data.lines import LONGEST_ROW, lines
from ffn_surgery.errors import SurgeryError

_DELIMITERS = ",\t;|"
_ROWS_TO_JUDGE_BY = 200


class _Dialect(NamedTuple):
    delimiter: str
    quoting: Any


class _Layout(NamedTuple):
    dialect: _Dialect
    header: list[str]
    header_line: int
    # The share of rows that have as many cells as the header.
    regularity: float


def delimited_rows(path: Path, tabs_expected: bool) -> Iterator[dict[str, Any]]:
    """One dict for each row below the header. Title lines and empty rows are passed over."""
    csv.field_size_limit(LONGEST_ROW)
    if (layout := _layout(path, tabs_expected)) is None:
        return
    names = [name.strip() for name in layout.header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SurgeryError(f"{path} has two columns named `{repeated[0]}`.", "Rename one of them.")
    for line, cells in _records(path, layout.dialect):
        if line <= layout.header_line or cells == layout.header:
            continue
        if any(cells[len(names) :]):
            raise SurgeryError(
                f"Line {line} of {path} has {len(cells)} cells, and the header has {len(names)}.",
                f"Put double quotes around any cell that holds {layout.dialect.delimiter!r}.",
            )
        padded = [*cells, *[""] * (len(names) - len(cells))]
        yield {name: cell for name, cell in zip(names, padded, strict=False) if name}


def _records(path: Path, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its last line."""
    reader = csv.reader(lines(path), **dialect._asdict(), strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise SurgeryError(
            f"The quotes in {path} do not pair up, at or before line {reader.line_num}.",
            'Close the open quote, and write a quote inside a quoted cell as "".',
        ) from error


def _layout(path: Path, tabs_expected: bool) -> _Layout | None:
    """The separator that cuts the most rows into as many cells as a header has."""
    expected = "\t" if tabs_expected else ","
    layouts: list[_Layout] = []
    faults = {}
    for delimiter in sorted(_DELIMITERS, key=lambda delimiter: delimiter != expected):
        try:
            layouts += filter(None, [_layout_with(path, _dialect(path, delimiter))])
        except SurgeryError as fault:
            faults[delimiter] = fault
    tables = [each for each in layouts if len(each.header) > 1 and each.regularity > 0.5]
    if tables:
        # Decimal commas are regular too, but only below the true header.
        return max(tables, key=lambda layout: (layout.regularity, -layout.header_line))
    if expected in faults:
        raise faults[expected]
    return next((each for each in layouts if each.dialect.delimiter == expected), None)


def _dialect(path: Path, delimiter: str) -> _Dialect:
    """Spreadsheets quote the cells of a TSV file. In GLUE's and its like, a quote is just text."""
    quoted, raw = _Dialect(delimiter, csv.QUOTE_MINIMAL), _Dialect(delimiter, csv.QUOTE_NONE)
    if delimiter != "\t" or all(len(cells) == 1 for _, cells in islice(_records(path, raw), 9)):
        return quoted
    try:
        cells = (cell for _, row in _records(path, quoted) for cell in row)
        swallows_rows = any("\t" in cell and "\n" in cell for cell in cells)
    except SurgeryError:
        return raw
    return raw if swallows_rows else quoted


def _layout_with(path: Path, dialect: _Dialect) -> _Layout | None:
    records = list(islice(_records(path, dialect), _ROWS_TO_JUDGE_BY))
    if not records:
        return None
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records]
    usual = Counter(filled).most_common(1)[0][0]
    # A title fills fewer cells than the rows do. pandas leaves the index column's name empty.
    start = next(
        index
        for index, (_, cells) in enumerate(records)
        if filled[index] >= usual or (filled[index] == usual - 1 and not cells[0].strip())
    )
    line, header = records[start]
    if len(header) > 1 and any(len(cell) > 60 or cell.endswith((".", "?")) for cell in header):
        # These are sentences, so the separator is only their punctuation.
        line, header = records[0]
    regular = sum(len(cells) == len(header) for _, cells in records[start:])
    return _Layout(dialect, header, line, regular / len(records[start:]))
