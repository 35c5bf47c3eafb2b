"""Rows from a file, a folder or a hub dataset. Nothing is held in memory but the first few."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ffn_surgery.config import DataOptions
from ffn_surgery.data.columns import Columns, spelt_alike
from ffn_surgery.data.files import (
    ACCEPTED,
    FORMATS,
    Row,
    dataset_rows,
    file_rows,
    layout_of,
    require_one_text_a_line,
    with_paths,
)
from ffn_surgery.data.folders import Folder
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.lines import COMPRESSED, first_rows
from ffn_surgery.data.splits import choose_split, split_named
from ffn_surgery.errors import SurgeryError, explained

# Reads a source from its start, and counts the rows that it skips.
type _Read = Callable[[Counter[str]], Iterator[Row]]


@dataclass(frozen=True)
class DataTable:
    """`rows` can be read once. If `lines`, they are the lines of a text file."""

    rows: Iterator[Row]
    columns: Columns
    lines: bool


def is_local(source: str) -> bool:
    return Path(source).exists()


def public_name(source: str) -> str:
    """What a published report may say of the data: no local path."""
    return f"local {'folder' if Path(source).is_dir() else 'file'}" if is_local(source) else source


def may_share_rows(test: DataOptions, training: DataOptions) -> bool:
    """Only a different source, or a split that was asked for by name, is sure to be other rows."""

    def named(options: DataOptions) -> tuple[object, ...]:
        if (path := Path(options.data or "")).is_file():
            return (path.resolve(),)
        split = options.split or "train"
        return path.resolve(), options.data_config, split_named(split) or split

    tested, trained = ({named(o) for o, _ in each.for_each_source()} for each in (test, training))
    return bool(test.data and training.data and tested & trained)


def no_text(source: str) -> SurgeryError:
    return SurgeryError(f"{source} holds no text.", "Give --data a source with text in it.")


def open_table(
    options: DataOptions,
    media: bool = False,
    left_out: LeftOut | None = None,
    prose: bool = False,
    buffer_rows: int = 0,
) -> DataTable:
    """`media` says that images or audio are wanted, so that file names in cells are paths, and
    `prose` that running text is. Given `buffer_rows`, a hub dataset is shuffled.
    """
    source, left_out = options.data or "", left_out or LeftOut()
    path = Path(source)
    named_like_a_file = path.suffix.lower() in {*FORMATS, *COMPRESSED} - {""}
    if not path.exists() and (named_like_a_file or source.startswith((".", "/"))):
        raise SurgeryError(f"There is no data at {source}.", "Check the path given to --data.")
    if path.is_file() or (path.is_dir() and not _is_for_datasets(path, options)):
        read, lines = _local(path, options, media, left_out, prose)
        rows = _of_one_split(read, options, left_out.rows)
    else:
        rows, lines = _dataset(source, options, buffer_rows)
    if not (head := first_rows(rows)):
        raise no_text(source)
    return DataTable(chain(head, rows), Columns(head, source), lines)


def _local(
    path: Path, options: DataOptions, media: bool, left_out: LeftOut, prose: bool
) -> tuple[_Read, bool]:
    files = [path]
    if path.is_dir():
        folder = Folder.read(path, options, media, left_out)
        left_out.show_files()
        if folder.media:
            return folder.media_rows, False
        if not (files := folder.tables):
            wanted = "images, audio or data files" if media else "text"
            raise SurgeryError(f"{path} holds no {wanted}.", ACCEPTED)
    # One book that starts with a table is still a book, so the largest file speaks for all.
    kind = layout_of(largest := max(files, key=lambda file: file.stat().st_size))
    if kind == "text" and not (prose or options.text_column):
        require_one_text_a_line(largest)

    def read(skipped: Counter[str]) -> Iterator[Row]:
        for file in files:
            rows = file_rows(file, kind)
            yield from (with_paths(row, file.parent) for row in rows) if media else rows

    return read, kind == "text"


def _of_one_split(read: _Read, options: DataOptions, skipped: Counter[str]) -> Iterator[Row]:
    """A column named `split` divides a table, as folders divide files."""
    rows = spelt_alike(read(skipped))
    head = first_rows(rows)
    column = Columns(head, "").find("split") or ""

    def split_of(row: Row) -> str:
        return split_named(name := str(row.get(column)).strip()) or name

    available = []
    if column and any(split_named(split_of(row)) for row in head):
        available = list(dict.fromkeys(map(split_of, spelt_alike(read(Counter())))))
    if sum(map(bool, map(split_named, available))) < 2:
        yield from chain(head, rows)
        return
    chosen = choose_split(available, options)
    for row in chain(head, rows):
        if split_of(row) == chosen:
            del row[column]
            yield row
        else:
            skipped["it is in another split"] += 1


def _is_saved_dataset(folder: Path) -> bool:
    saved = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return saved or (folder / "dataset_dict.json").is_file()


def _is_for_datasets(folder: Path, options: DataOptions) -> bool:
    """A `save_to_disk` folder, or a copy of a hub dataset whose card says how to read it."""
    card = folder / "README.md"
    configured = card.is_file() and b"\nconfigs:" in card.read_bytes()
    return configured or options.data_config is not None or _is_saved_dataset(folder)


def _dataset(source: str, options: DataOptions, buffer_rows: int) -> tuple[Iterator[Row], bool]:
    import datasets

    path = Path(source)
    cure = "Check the name or path, and --data-config and --split if the dataset has them."
    with explained(f"Cannot open the dataset {source}", cure), _without_unpickling():
        location = str(path.resolve()) if path.exists() else source
        dataset: Any
        if path.exists() and _is_saved_dataset(path):
            if options.data_config:
                raise SurgeryError(f"{source} has no configurations.", "Leave out --data-config.")
            dataset = datasets.load_from_disk(location)
        else:
            dataset = datasets.load_dataset(location, options.data_config, streaming=True)
    splits = dataset if isinstance(dataset, dict) else {str(dataset.split or "train"): dataset}
    dataset = splits[choose_split(list(splits), options)]
    lines = dataset.info.builder_name == "text"
    if not path.exists() and not lines and buffer_rows:
        dataset = dataset.shuffle(seed=options.seed, buffer_size=buffer_rows)

    def rows() -> Iterator[Row]:
        with explained(f"Cannot read {source}", ACCEPTED), _without_unpickling():
            yield from spelt_alike(dataset_rows(dataset))

    return rows(), lines


def _without_unpickling() -> AbstractContextManager[Any]:
    """`datasets` would pass the .pth members of a WebDataset to `torch.load`."""
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    return patch.dict(WebDataset.DECODERS, pth=bytes)
