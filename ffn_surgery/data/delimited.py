"""CSV and TSV as spreadsheets and research tools write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.data.columns import is_number, is_usual_name
from ffn_surgery.data.lines import LONGEST_ROW, ROWS_TO_JUDGE_BY, first_rows, lines, table_lines
from ffn_surgery.errors import SurgeryError
from ffn_surgery.runtime.progress import log

_DELIMITERS = ",\t;|"
# In one column, nothing but its length tells a cell of several lines from several rows.
_MOST_LINES_IN_A_LONE_CELL = 4

type _Records = list[tuple[int, list[str]]]


class _Dialect(NamedTuple):
    delimiter: str
    quoting: Any


class _Layout(NamedTuple):
    dialect: _Dialect
    header: list[str]
    header_line: int
    # The share of rows that have as many cells as the header.
    regularity: float
    # The first rows below the header.
    head: list[list[str]]


def delimited_rows(path: Path, tabs_expected: bool) -> Iterator[dict[str, Any]]:
    """One dict for each row below the header. Title lines and empty rows are passed over."""
    if (layout := _layout(path, tabs_expected)) is None:
        return
    names = [name.strip() for name in layout.header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SurgeryError(f"{path} has two columns named `{repeated[0]}`.", "Rename one of them.")
    if (
        any(map(_is_sentence, names))
        and _has_a_value(layout)
        and not any(map(is_usual_name, names))
    ):
        raise SurgeryError(
            f"{path} has no header: line {layout.header_line} is a row like the others.",
            "Add a first line that names the columns, such as `text` and `label`.",
        )
    if len(names) == 1 and _is_sentence(names[0]) and not is_usual_name(names[0]):
        log(f"{path.name} seems to have no header, so its first line is a row too.")
        names = ["text"]
        yield {"text": layout.header[0]}
    for line, cells in _rows(path, layout):
        if len(names) == 1 and all(cell.startswith(" ") for cell in cells[1:]):
            # A lone column needs no quotes around its sentences' commas.
            cells = [layout.dialect.delimiter.join(cells)]
        if any(cells[len(names) :]):
            raise SurgeryError(
                f"Line {line} of {path} has {len(cells)} cells, and the header has {len(names)}.",
                f"Put double quotes around any cell that holds {layout.dialect.delimiter!r}.",
            )
        padded = [*cells, *[""] * (len(names) - len(cells))]
        yield {name: cell for name, cell in zip(names, padded, strict=False) if name}


def has_header(path: Path) -> bool:
    """Whether a file that is named as plain text is a table, as a spreadsheet saves one."""
    with suppress(SurgeryError):
        if (layout := _layout(path, True, ROWS_TO_JUDGE_BY)) and layout.regularity > 0.9:
            names = list(filter(str.strip, layout.header))
            if len(names) < 2 or any(map(_is_sentence, names)) or _has_a_value(layout):
                return False
            has_text = any(_is_sentence(cell) for row in layout.head for cell in row)
            return any(map(is_usual_name, names)) or (has_text and layout.dialect.delimiter == "\t")
    return False


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 3 or len(cell) > 60 or cell.endswith((".", "?", "!"))


def _has_a_value(layout: _Layout) -> bool:
    """Whether the header has a number, or what a cell below it has."""
    below = [row for row in layout.head if row != layout.header]
    return any(
        is_number(name) or any(row[at : at + 1] == [name] for row in below)
        for at, name in enumerate(layout.header)
        if name
    )


def _rows(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    delimiter, trusts_quotes, told = layout.dialect.delimiter, _quotes_on_purpose(layout), False
    for line, cells in _records(path, layout.dialect):
        if line <= layout.header_line or cells == layout.header:
            continue
        if trusts_quotes or not (rows := _swallowed(cells, delimiter, len(layout.header))):
            yield line, cells
            continue
        if not told:
            told = True
            log(f"A stray quote in {path.name} closes at line {line}. It is read as plain text.")
        yield from enumerate(rows, line + 1 - len(rows))


def _quotes_on_purpose(layout: _Layout) -> bool:
    """Whether the first rows have cells that needed their quotes."""
    delimiter, width = layout.dialect.delimiter, len(layout.header)
    long = [row for row in layout.head if any("\n" in cell for cell in row)]
    return (
        any(delimiter in cell and "\n" not in cell for row in layout.head for cell in row)
        or not all(_swallowed(row, delimiter, width) for row in long)
        or (width == 1 and len(long) > len(layout.head) / 2)
    )


def _swallowed(cells: list[str], delimiter: str, width: int) -> list[list[str]]:
    """The rows that one stray quote opened and another closed, if that is what these cells are."""
    if not any("\n" in cell for cell in cells):
        return []
    text = delimiter.join(f'"{cell}"' if "\n" in cell else cell for cell in cells)
    rows = [line.split(delimiter) for line in text.split("\n") if line.strip()]
    if width == 1:
        is_prose = len(rows) <= _MOST_LINES_IN_A_LONE_CELL or "\n\n" in text
    else:
        is_prose = delimiter != "\t" and f"{delimiter} " in text
    return rows if not is_prose and all(len(row) == width for row in rows) else []


def _records(path: Path, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its last line."""
    reader = csv.reader(table_lines(path), **dialect._asdict(), strict=True)
    try:
        for cells in reader:
            # Excel may name the separator on a line of its own.
            is_hint = reader.line_num == 1 and re.fullmatch(r"sep=.?", "".join(cells))
            if any(cell.strip() for cell in cells) and not is_hint:
                yield reader.line_num, cells
    except csv.Error as error:
        raise SurgeryError(
            f"The quotes in {path} do not pair up, at or before line {reader.line_num}.",
            'Close the open quote, and write a quote inside a quoted cell as "".',
        ) from error


def _layout(path: Path, tabs_expected: bool, most_rows: int | None = None) -> _Layout | None:
    """The separator that cuts the most rows into as many cells as a header has."""
    csv.field_size_limit(LONGEST_ROW)
    expected = "\t" if tabs_expected else ","
    layouts: list[_Layout] = []
    faults = {}
    for delimiter in sorted(_DELIMITERS, key=lambda delimiter: delimiter != expected):
        try:
            dialect = _dialect(path, delimiter, tabs_expected, most_rows)
            layouts += filter(None, [_layout_with(path, dialect)])
        except SurgeryError as fault:
            faults[delimiter] = fault
    tables = [each for each in layouts if len(each.header) > 1 and each.regularity > 0.5]
    if tables:
        # Decimal commas are regular too, but only below the true header.
        return max(tables, key=lambda layout: (layout.regularity, -layout.header_line))
    if expected in faults:
        raise faults[expected]
    return next((each for each in layouts if each.dialect.delimiter == expected), None)


def _dialect(path: Path, delimiter: str, tabs_expected: bool, most_rows: int | None) -> _Dialect:
    """Spreadsheets quote the cells of a TSV file. In GLUE's and its like, a quote is just text."""
    quoted, raw = _Dialect(delimiter, csv.QUOTE_MINIMAL), _Dialect(delimiter, csv.QUOTE_NONE)
    if delimiter != "\t" or not (tabs_expected or any("\t" in s for s in islice(lines(path), 9))):
        return quoted
    try:
        cells = (cell for _, row in islice(_records(path, quoted), most_rows) for cell in row)
        swallows_rows = any("\t" in cell and "\n" in cell for cell in cells)
    except SurgeryError:
        return raw
    return raw if swallows_rows else quoted


def _layout_with(path: Path, dialect: _Dialect) -> _Layout | None:
    if not (records := first_rows(_records(path, dialect))):
        return None
    start = _header_at(records)
    (line, header), head = records[start], [cells for _, cells in records[start + 1 :]]
    regular = 1 + sum(len(cells) == len(header) for cells in head)
    return _Layout(dialect, header, line, regular / (1 + len(head)), head)


def _header_at(records: _Records) -> int:
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records]
    usual = Counter(filled).most_common(1)[0][0]
    # A title fills fewer cells than the rows do. pandas leaves the index column's name empty.
    start = next(
        index
        for index, (_, cells) in enumerate(records)
        if filled[index] >= usual or (filled[index] == usual - 1 and not cells[0].strip())
    )
    header = records[start][1]
    if len(header) > 1 and any(map(is_usual_name, header)):
        return start
    # One column, under a title or with separators that are only its sentences' punctuation.
    opening = records[: max(start, 3 * (len(header) == 1))]
    lone = (
        at for at, (_, cells) in enumerate(opening) if len(cells) == 1 and is_usual_name(*cells)
    )
    is_prose = len(header) > 1 and any(len(c) > 60 or c.endswith((".", "?")) for c in header)
    return next(lone, 0 if is_prose else start)
