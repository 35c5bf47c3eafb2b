"""The rows of a JSON file: one to a line, or one value in a layout that a usual tool writes.

`datasets` reads JSON with Arrow, which fails on a row of over a megabyte.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ffn_surgery.data.columns import is_usual_name
from ffn_surgery.data.lines import LONGEST_ROW, lines, table_lines
from ffn_surgery.data.splits import split_named
from ffn_surgery.errors import SurgeryError

_ONE_TO_A_LINE = "Write JSON Lines: one object to a line."
_WRAPPERS = "data", "rows", "records", "examples", "items", "instances"


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    filled = ((number, line) for number, line in enumerate(table_lines(path), 1) if line.strip())
    if not (head := list(islice(filled, 2))):
        return
    opening, values = head[0][1].strip(), _of_document(path)
    if len(head) > 1 and opening.startswith("{") and opening.endswith("}"):
        values = (_parsed(line, f"Line {n} of {path}") for n, line in chain(head, filled))
    for value in values:
        if not isinstance(value, dict):
            if not isinstance(value, str | None):
                raise SurgeryError(
                    f"{path} has {str(value)[:40]} where a row should be.", _ONE_TO_A_LINE
                )
            yield {"text": value}
        elif "qas" in value or "paragraphs" in value:
            yield from _questions(value)
        else:
            yield value


def _of_document(path: Path) -> Iterator[Any]:
    kept, room = [], LONGEST_ROW
    for part in lines(path):
        if (room := room - len(part)) < 0:
            raise SurgeryError(
                f"{path} is one JSON value of over {LONGEST_ROW:,} characters.", _ONE_TO_A_LINE
            )
        kept.append(part)
    document = _parsed("".join(kept), str(path))
    if isinstance(document, dict) and ".json" in map(str.lower, path.suffixes):
        yield from _of_object(document, path)
    else:
        yield from document if isinstance(document, list) else [document]


def _of_object(document: dict[str, Any], path: Path) -> Iterable[Any]:
    """Each `orient` of pandas, and rows under a key such as `data`. Anything else is one row."""
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    if len(splits := [name for name in lists if split_named(name)]) > 1:
        raise SurgeryError(
            f"{path} holds several splits: {', '.join(splits)}.", "Save each as a file of its own."
        )
    if {"columns", "data"} <= lists.keys() <= {"columns", "data", "index"}:
        return (dict(zip(lists["columns"], row, strict=True)) for row in lists["data"])
    wrapped = [name for name in lists if name.lower() in _WRAPPERS or name in splits]
    if len(wrapped) == 1 and not any(map(is_usual_name, document)):
        return lists[wrapped[0]]
    if len(lists) == len(document):
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    if all(map(str.isdigit, document)):
        return document.values()
    if not all(isinstance(value, dict) for value in document.values()):
        return [document]
    inner = list(dict.fromkeys(key for value in document.values() for key in value))
    if _likeness_to_names(inner) > _likeness_to_names(list(document)):
        return document.values()
    if len(document) == 1 and not (is_usual_name(*document) or all(map(str.isdigit, inner))):
        return [document]
    return ({name: column.get(key) for name, column in document.items()} for key in inner)


def _likeness_to_names(keys: list[str]) -> tuple[bool, bool, int]:
    """Of a table's two axes, the one with more of it is the columns."""
    return any(map(is_usual_name, keys)), not all(map(str.isdigit, keys)), -len(keys)


def _questions(value: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """SQuAD nests questions in paragraphs, and those in articles. The Hub's copy is flat."""
    paragraphs = value.get("paragraphs", [value])
    if not (isinstance(paragraphs, list) and paragraphs and all(map(_has_questions, paragraphs))):
        yield value
        return
    for paragraph in paragraphs:
        for asked in paragraph["qas"]:
            row = {"question": asked["question"], "context": paragraph["context"]}
            # A question with no key for answers is unlabelled, and not unanswerable.
            if "answers" in asked:
                row["answers"] = {
                    "text": [a["text"] if isinstance(a, dict) else a for a in asked["answers"]]
                }
            yield row


def _has_questions(paragraph: Any) -> bool:
    return isinstance(paragraph, dict) and {"context", "qas"} <= paragraph.keys()


def _parsed(text: str, place: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise SurgeryError(f"{place} is not valid JSON: {error}.", _ONE_TO_A_LINE) from None
