"""Rows from a file, a folder or a hub dataset. Nothing is held in memory but the first few."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ffn_surgery.config import DataOptions
from ffn_surgery.data.columns import Columns
from ffn_surgery.data.files import (
    ACCEPTED,
    COMPRESSED,
    FORMATS,
    Row,
    dataset_rows,
    file_rows,
    format_of,
    with_paths,
)
from ffn_surgery.data.folders import choose_split, files_of_split, media_rows, usual_name
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.progress import log

_ROWS_TO_JUDGE_BY = 200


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
        return path.resolve(), options.data_config, usual_name(options.split or "train")

    return bool(test.data and training.data) and named(test) == named(training)


def no_text(source: str) -> SurgeryError:
    return SurgeryError(f"{source} holds no text.", "Give --data a source with text in it.")


def open_table(options: DataOptions, media: bool = False) -> DataTable:
    """`media` says that images or audio are wanted, so that file names in cells are paths."""
    source = options.data or ""
    path = Path(source)
    named_like_a_file = path.suffix.lower() in {*FORMATS, *COMPRESSED} - {""}
    if not path.exists() and (named_like_a_file or source.startswith((".", "/"))):
        raise SurgeryError(f"There is no data at {source}.", "Check the path given to --data.")
    if path.is_file():
        rows, lines = _files([path], media)
    elif path.is_dir() and not _is_for_datasets(path, options):
        files = files_of_split(path, options, media)
        if not files:
            wanted = "images, audio or data files" if media else "text"
            raise SurgeryError(f"{source} holds no {wanted}.", ACCEPTED)
        described = media_rows(files)
        rows, lines = (described, False) if described else _files(files, media)
    else:
        rows, lines = _dataset(source, options)
    head = list(islice(rows, _ROWS_TO_JUDGE_BY))
    if not head:
        raise no_text(source)
    return DataTable(chain(head, rows), Columns(head, source), lines)


def _is_saved_dataset(folder: Path) -> bool:
    saved = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return saved or (folder / "dataset_dict.json").is_file()


def _is_for_datasets(folder: Path, options: DataOptions) -> bool:
    """A `save_to_disk` folder, or a copy of a hub dataset whose card says how to read it."""
    card = folder / "README.md"
    configured = card.is_file() and b"\nconfigs:" in card.read_bytes()
    return configured or options.data_config is not None or _is_saved_dataset(folder)


def _files(files: list[Path], media: bool) -> tuple[Iterator[Row], bool]:
    """Those of the format that holds the most. The others are notes or settings."""
    sizes: Counter[str | None] = Counter()
    for path in files:
        sizes[format_of(path)] += path.stat().st_size
    kind = max(sizes, key=sizes.__getitem__)
    kept = [p for p in files if format_of(p) == kind and (p.stat().st_size or not sizes[kind])]
    if len(kept) < len(files):
        log(f"Reading the {len(kept)} {kind} files, and not the {len(files) - len(kept)} others.")
    rows = (with_paths(row, p.parent) if media else row for p in kept for row in file_rows(p))
    return rows, kind == "text"


def _dataset(source: str, options: DataOptions) -> tuple[Iterator[Row], bool]:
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
    if not path.exists() and not lines and options.shuffles_shards:
        dataset = dataset.shuffle(seed=options.seed, buffer_size=1)

    def rows() -> Iterator[Row]:
        with explained(f"Cannot read {source}", ACCEPTED), _without_unpickling():
            yield from dataset_rows(dataset)

    return rows(), lines


def _without_unpickling() -> AbstractContextManager[Any]:
    """`datasets` would pass the .pth members of a WebDataset to `torch.load`."""
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    return patch.dict(WebDataset.DECODERS, pth=bytes)
