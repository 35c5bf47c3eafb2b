"""Read a column of labels as a model's classes, in one way for all its rows, or as numbers."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

from ffn_surgery.errors import SurgeryError
from ffn_surgery.runtime.progress import log

# How R, pandas and spreadsheets mark a missing value. GLUE and SNLI have marks of their own.
_MISSING = "", "na", "n/a", "#n/a", "nan", "null", "-"
_NO_CLASS = (*_MISSING, "-1", "-100")
# More than any model has classes. A column with more is of something else.
_MOST_VALUES = 100_000
_SHORTEST_ABBREVIATION = 3


class _Label(NamedTuple):
    """`name` is what the data set itself calls a label that it stores as a number."""

    text: str
    name: str | None

    @classmethod
    def of(cls, value: Any) -> Self:
        return cls(_text("" if value is None else value), getattr(value, "name", None))

    def __str__(self) -> str:
        return f"{self.text} ({self.name})" if self.name else self.text


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, int) else value).strip()


@lru_cache(maxsize=4096)
def _plain(text: str) -> str:
    """Without letter case, and with 1.0 and 01 as 1."""
    with suppress(SurgeryError):
        if (value := number(text)) is not None and value.is_integer():
            return str(int(value))
    return text.lower()


@dataclass
class LabelColumn:
    """All that a column holds. `flags` has the lengths of its rows, while each is 0s and 1s."""

    counts: Counter[_Label] = field(default_factory=Counter)
    flags: set[int | None] = field(default_factory=set)

    def add(self, cell: Any) -> None:
        labels = [*map(_Label.of, cell if isinstance(cell, list) else [cell])]
        if isinstance(cell, list) and cell:
            are_flags = all(_plain(label.text) in ("0", "1") for label in labels)
            self.flags.add(len(labels) if are_flags else None)
        if len(self.counts) < _MOST_VALUES:
            self.counts.update(labels)


@dataclass(frozen=True)
class Reading:
    """One way to take labels for classes. With `multi_hot`, a row is a flag for each class."""

    kind: str
    classes: Mapping[str, int]
    multi_hot: bool = False

    def find(self, label: _Label) -> int | None:
        text = label.name if label.name is not None and self.kind == "names" else label.text
        return self.classes.get(text, self.classes.get(_plain(text)))

    def is_stray(self, label: _Label) -> bool:
        return self.find(label) is None and _plain(label.text) not in _NO_CLASS

    def index(self, value: Any) -> int | None:
        """None for a mark that means no label."""
        if self.is_stray(label := _Label.of(value)):
            raise self.fault(label)
        return self.find(label)

    def fault(self, label: _Label) -> SurgeryError:
        known = {index: name for name, index in reversed(list(self.classes.items()))}
        return SurgeryError(
            f"The label {str(label)[:60]} is not one of the model's {self.kind}: "
            f"{', '.join(known[index] for index in sorted(known)[:8])}.",
            f"Use the classes' names throughout, or numbers from 0 to {max(known)}.",
        )


def read_classes(
    column: LabelColumn, id2label: Mapping[Any, Any], given: str | None, stray_share: float = 0.0
) -> Reading:
    """The reading that fits the whole column, but for this share. `given` is --labels-are."""
    names = {int(index): str(name) for index, name in id2label.items()}
    counts, readings = column.counts, [_by_name(names, column), _by_index(names)]
    readings = [reading for reading in readings if given in (None, reading.kind)]

    def rows_read(reading: Reading) -> int:
        return sum(count for label, count in counts.items() if reading.find(label) is not None)

    best, *others = sorted(readings, key=rows_read, reverse=True)
    strays = list(filter(best.is_stray, counts))
    if sum(map(counts.__getitem__, strays)) > stray_share * counts.total():
        raise best.fault(strays[0])
    if given:
        return best
    both_fit = rows_read(others[0]) == rows_read(best)
    # A data set that names its classes has said which it means.
    for label in (label for label in counts if label.name is None):
        if both_fit and others[0].find(label) != best.find(label):
            raise SurgeryError(
                f"The labels have two readings: {label} could be a class's name, or the index of "
                f"another. The classes are {', '.join(list(names.values())[:8])}.",
                "Give --labels-are names, or --labels-are indices.",
            )
    if best.kind == "indices":
        _check_minus_one(counts, len(names))
        _check_own_names(counts, readings[0], names)
    return best


def _are_unnamed(names: Mapping[int, str]) -> bool:
    return all(name == f"LABEL_{index}" for index, name in names.items())


def _by_index(names: Mapping[int, str]) -> Reading:
    classes = {str(index): index for index in names}
    if _are_unnamed(names):
        classes |= {name.lower(): index for index, name in names.items()}
    return Reading("indices", classes | ({"false": 0, "true": 1} if len(names) == 2 else {}))


def _by_name(names: Mapping[int, str], column: LabelColumn) -> Reading:
    """A data set's own names may be abbreviations, such as `pos` for `positive`."""
    classes = {name: index for index, name in names.items()}
    classes |= {
        _plain(name): index for name, index in classes.items() if _plain(name) not in classes
    }
    for own in {_plain(label.name) for label in column.counts if label.name} - classes.keys():
        alike = [index for index, name in names.items() if _abbreviates(own, name.lower())]
        if len(alike) == 1:
            classes[own] = alike[0]
    return Reading("names", classes)


def _abbreviates(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return len(short) >= _SHORTEST_ABBREVIATION and short.isalpha() and long.startswith(short)


def _check_minus_one(counts: Counter[_Label], classes: int) -> None:
    if not (rows := sum(n for label, n in counts.items() if _plain(label.text) == "-1")):
        return
    if len(values := {_plain(label.text) for label in counts} - {*_MISSING, "-100"}) == classes:
        raise SurgeryError(
            f"The labels have two readings: with {', '.join(sorted(values))} for {classes} "
            "classes, -1 could be the first class, or mean that a row has no label.",
            "Number the classes from 0. If -1 means no label, give --labels-are indices.",
        )
    log(f"The label -1 is taken to mean no label, {rows:,} times.")


def _check_own_names(counts: Counter[_Label], by_name: Reading, names: Mapping[int, str]) -> None:
    """The data set's names for its numbers are not all the model's."""
    named = sorted(label for label in counts if label.name and int(label.text) in names)
    pairs = ", ".join(f"{label.name} for {names[int(label.text)]}" for label in named[:8])
    if any(by_name.find(label) not in (None, int(label.text)) for label in named):
        raise SurgeryError(
            f"The data's classes are in another order than the model's, which would take {pairs}.",
            "Give them the model's names, or if that order is right, --labels-are indices.",
        )
    if named and not _are_unnamed(names):
        log(f"The data's classes have other names, so they are matched by their order: {pairs}.")


def number(value: Any) -> float | None:
    """A decimal comma is read, unless it could be marking thousands."""
    text = _text(value)
    if text.lower() in _MISSING:
        return None
    with suppress(ValueError):
        ambiguous = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
        if not ambiguous and math.isfinite(parsed := float(text.replace(",", "."))):
            return parsed
    raise SurgeryError(
        f"The label {value!r} is not a plain number.",
        "Write scores with a decimal point and no thousands separator.",
    )
