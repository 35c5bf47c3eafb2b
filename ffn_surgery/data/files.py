"""The rows of one local file."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ffn_surgery.data.conll import conll_rows, is_conll
from ffn_surgery.data.delimited import delimited_rows, has_header
from ffn_surgery.data.json_rows import json_rows
from ffn_surgery.data.lines import COMPRESSED, first_rows, lines
from ffn_surgery.data.media import is_media, kind_of_file
from ffn_surgery.errors import SurgeryError, explained

type Row = dict[str, Any]

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw", ""), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
ACCEPTED = "Give text, CSV, TSV, CoNLL, JSON Lines (one object to a line) or Parquet."


class ClassIndex(int):
    """A label's number, from a data set that also names its classes."""

    name: str


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix)


def layout_of(path: Path) -> str:
    """Its format, unless what it holds is at odds with its name."""
    if (kind := format_of(path)) is None:
        raise SurgeryError(f"{path} is a {path.suffix} file, which cannot be read.", ACCEPTED)
    if path.stat().st_size == 0:
        raise SurgeryError(f"{path} is empty.", "Give --data a file with text in it.")
    with explained(f"Cannot read {path}", ACCEPTED):
        if kind in ("text", "tsv") and is_conll(path):
            return "conll"
        return "tsv" if kind == "text" and has_header(path) else kind


def require_one_text_a_line(path: Path) -> None:
    """Otherwise a label, or a translation, would be read as a part of the text."""
    head = [line.strip() for line in first_rows(lines(path)) if line.strip()]
    if sum("\t" in line for line in head) > 0.9 * len(head):
        raise SurgeryError(
            f"{path} has columns, parted by tabs, but no header that names them.",
            "Add a first line such as `text`, a tab and `label`. To read each line as one text, "
            "give --text-column text.",
        )


def file_rows(path: Path, kind: str | None = None) -> Iterator[Row]:
    kind = kind or layout_of(path)
    with explained(f"Cannot read {path}", ACCEPTED):
        if kind in ("csv", "tsv"):
            yield from delimited_rows(path, tabs_expected=kind == "tsv")
        elif kind == "conll":
            yield from conll_rows(path)
        elif kind == "text":
            yield from ({"text": line.removesuffix("\n")} for line in lines(path))
        elif kind == "json":
            yield from map(_flattened, json_rows(path))
        else:
            from datasets import IterableDataset

            yield from dataset_rows(IterableDataset.from_parquet(glob.escape(str(path.absolute()))))


def with_paths(row: Row, folder: Path) -> Row:
    """A cell that names an image or audio file becomes its path, counted from `folder`."""

    def resolve(value: Any) -> Any:
        names_a_file = isinstance(value, str) and len(value) < 1000 and kind_of_file(value.strip())
        return folder / value.strip().replace("\\", "/") if names_a_file else value

    return {name: resolve(value) for name, value in row.items()}


def dataset_rows(dataset: Any) -> Iterator[Row]:
    """Media stay undecoded."""
    coded = {name: each for name, each in (dataset.features or {}).items() if _is_coded(each)}
    for table in dataset.with_format("arrow").iter(batch_size=32):
        for stored in table.to_pylist():
            yield _flattened(stored | {name: _decoded(stored[name], coded[name]) for name in coded})


def _flattened(stored: Row) -> Row:
    """A nested record, such as `translation`, gives `translation.en`. NaN marks an empty cell."""
    row: Row = {}
    for key, value in stored.items():
        if isinstance(value, dict) and not is_media(value):
            row |= {f"{key}.{part}": inner for part, inner in value.items()}
        else:
            row[str(key)] = value
    return {key: None if value != value else value for key, value in row.items()}


def _is_coded(feature: Any) -> bool:
    """Whether Arrow holds any part of it as a class's number, or as JSON."""
    from datasets import ClassLabel, Json

    if isinstance(feature, dict):
        return any(map(_is_coded, feature.values()))
    inner = getattr(feature, "feature", None)
    return isinstance(feature, ClassLabel | Json) or (inner is not None and _is_coded(inner))


def _decoded(value: Any, feature: Any) -> Any:
    if value is None or not _is_coded(feature):
        return value
    if isinstance(feature, dict):
        return {name: _decoded(part, feature.get(name)) for name, part in value.items()}
    if hasattr(feature, "feature"):
        return [_decoded(item, feature.feature) for item in value]
    if not hasattr(feature, "names"):
        return feature.decode_example(value)
    if not 0 <= value < len(feature.names):
        return None
    index = ClassIndex(value)
    index.name = feature.names[value]
    return index
