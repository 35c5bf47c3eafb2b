"""Find columns by name or by what they hold, and read text from their cells."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from ffn_surgery.data.left_out import EMPTY
from ffn_surgery.data.media import is_media
from ffn_surgery.errors import SurgeryError, explained

_NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)
_TEXT_NAMES = "messages", "conversations", "sentence", "caption"
LABEL_NAMES = "label", "labels", "target", "class", "gold_label", "score", "ner_tags", "tags"
_NEVER_INPUT = (*LABEL_NAMES, "id", "idx", "file_name")
_NAME_THE_TEXT = "Name the one to read with --text-column."
_ROLES = {"human": "user", "gpt": "assistant"}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).lower()


_USUAL_NAMES = {*map(_plain, ("text", "tag", "question", "context", *_TEXT_NAMES, *_NEVER_INPUT))}


def is_usual_name(name: str) -> bool:
    return _plain(name).rstrip("12") in _USUAL_NAMES


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def spelt_alike(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """`Text` in a later row or file is the column that an earlier one called `text`."""
    first: dict[str, str] = {}

    @lru_cache(maxsize=64)
    def respelt(names: tuple[str, ...]) -> tuple[str, ...]:
        usual = tuple(first.setdefault(_plain(name), name) for name in names)
        return usual if len({*usual}) == len(names) else names

    for row in rows:
        usual = respelt(names := tuple(row))
        yield row if usual == names else dict(zip(usual, row.values(), strict=True))


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_text(value: object) -> bool:
    return is_chat(value) or (isinstance(value, str) and not is_number(value or "0"))


@dataclass(frozen=True)
class Columns:
    """The columns of a source, judged by its first rows."""

    head: Sequence[Mapping[str, Any]]
    source: str

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.head for name in row))

    def find(self, *wanted: str) -> str | None:
        """The first of these that exists, whatever its letter case, spacing or nesting."""
        for name in wanted:
            if name in self.names:
                return name
            for simplify in (_plain, lambda found: _plain(found.rpartition(".")[2])):
                matches = [found for found in self.names if simplify(found) == _plain(name)]
                if len(matches) == 1:
                    return matches[0]
        return None

    def choose(self, given: str | None, flag: str, usual: Iterable[str] = ()) -> str | None:
        """The column that the user named with `flag`, or else one with a usual name."""
        if given is None:
            return self.find(*usual)
        if found := self.find(given):
            return found
        raise self.fault(f"has no column `{given}`", f"Name the one to read with {flag}.")

    def holding(self, test: Callable[[Any], bool]) -> list[str]:
        return [name for name in self.names if any(test(row.get(name)) for row in self.head)]

    def optional_text(self, given: str | None, taken: Iterable[str | None] = ()) -> str | None:
        """The column of input text. None if no column holds text."""
        textual = self.holding(_is_text)
        usual = ["text", *(name for name in _TEXT_NAMES if self.find(name) in textual)]
        if (found := self.choose(given, "--text-column", usual)) and found not in taken:
            cells = [row.get(found) for row in self.head]
            if found not in textual and any(isinstance(cell, int | float) for cell in cells):
                raise self.fault(f"has numbers in `{found}`, not text", _NAME_THE_TEXT)
            return found
        taken = {*taken, *map(self.find, _NEVER_INPUT)}
        candidates = [name for name in textual if name not in taken]
        if len(candidates) > 1:
            raise self._no_single_text()
        return next(iter(candidates), None)

    def text(self, given: str | None, taken: Iterable[str | None] = ()) -> str:
        if found := self.optional_text(given, taken):
            return found
        raise self._no_single_text()

    def media(self, kind: str) -> str:
        candidates = self.holding(is_media)
        if (usual := self.find(kind, "file_name", "img", "file")) in candidates:
            return str(usual)
        if len(candidates) == 1:
            return candidates[0]
        raise self.fault(
            f"has no single column of {kind} data, which this model needs",
            f"Give --data a folder of {kind} files, or a dataset with a column named `{kind}`.",
        )

    def _no_single_text(self) -> SurgeryError:
        return self.fault("has no single column of text", _NAME_THE_TEXT)

    def fault(self, cause: str, cure: str) -> SurgeryError:
        return SurgeryError(
            f"{self.source} {cause}. Its columns are: {', '.join(self.names)}.", cure
        )


def why_blank(row: Mapping[str, Any], column: str) -> str | None:
    """The reason to skip a row that has nothing in this column."""
    if column not in row:
        return f"it has no column `{column}`"
    cell = row[column]
    return EMPTY if cell in (None, []) or (isinstance(cell, str) and not cell.strip()) else None


def text_of(row: Mapping[str, Any], column: str, tokenizer: Any) -> str:
    """A cell as text, which may be blank. A conversation goes through the chat template."""
    value = row.get(column)
    if is_chat(value):
        cure = "Give rows of plain text, or `role` and `content` to a model with a chat template."
        with explained(f"Cannot apply the chat template to column `{column}`", cure):
            return str(tokenizer.apply_chat_template(_messages(value), tokenize=False))
    if isinstance(value, int | float):
        # Among texts, it is one that a tool took for a number, such as 1984.
        return str(value)
    if not isinstance(value, str | None) and value != []:
        raise SurgeryError(
            f"Column `{column}` holds {type(value).__name__}, not text.",
            "Name a column of text with --text-column.",
        )
    return (value or "").removeprefix("\ufeff").replace("\r\n", "\n")


def _messages(turns: Any) -> list[dict[str, Any]]:
    """Arrow fills absent keys with None. ShareGPT has its own names for the two that matter."""
    return [
        {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
        if "from" in turn
        else {key: value for key, value in turn.items() if value is not None}
        for turn in turns
    ]
