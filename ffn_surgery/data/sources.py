"""Documents from a file, a folder or a hub dataset, streamed through `datasets`."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets

from ffn_surgery.config import DataOptions
from ffn_surgery.data.passages import join_lines
from ffn_surgery.errors import SurgeryError, explained

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw", ""), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".parquet": "parquet",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_ACCEPTED = "Give UTF-8 text (.txt), JSON Lines (.jsonl, one object to a line) or Parquet."


def is_local(source: str) -> bool:
    return Path(source).exists()


def public_name(source: str) -> str:
    """What a published report may say of the data: no local path."""
    return f"local {'folder' if Path(source).is_dir() else 'file'}" if is_local(source) else source


def documents(source: str, options: DataOptions) -> Iterator[str]:
    """Each row's text. The lines of a text file are running text, so they are joined."""
    dataset = _open(source, options)
    with explained(f"Cannot read {source}", _ACCEPTED):
        texts = _texts(dataset.iter(batch_size=1000), options.text_column, source)
        if dataset.info.builder_name == "text":
            yield from join_lines(options.prefix + line.rstrip() for line in texts)
        else:
            yield from (options.prefix + text for text in texts)


def _open(source: str, options: DataOptions) -> Any:
    path = Path(source)
    if path.is_file():
        return _open_file(path)
    named_like_a_file = path.suffix.lower() in {*_FORMATS, *_COMPRESSED, ".csv", ".tsv"} - {""}
    if not path.exists() and (named_like_a_file or source.startswith((".", "/"))):
        raise SurgeryError(f"There is no data at {source}.", "Check the path given to --data.")
    cure = "Check the name or path, and --data-config and --split if the dataset has them."
    with explained(f"Cannot open the dataset {source}", cure):
        location = str(path.resolve()) if path.exists() else source
        dataset = datasets.load_dataset(location, options.data_config, streaming=True)
    split = options.split or "train"
    if split not in dataset:
        raise SurgeryError(
            f"{source} has no split `{split}`.", f"Give --split with one of: {', '.join(dataset)}."
        )
    dataset = dataset[split]
    if path.exists() and dataset.info.builder_name not in _FORMATS.values():
        raise SurgeryError(f"{source} holds {dataset.info.builder_name} data.", _ACCEPTED)
    if path.exists() or dataset.info.builder_name == "text":
        return dataset
    # Only the start of a large hub dataset is read, so its shards come in random order.
    return dataset.shuffle(seed=options.seed, buffer_size=1)


def _open_file(path: Path) -> Any:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
    if suffix not in _FORMATS:
        raise SurgeryError(f"{path} is a {suffix} file, which cannot be read.", _ACCEPTED)
    if path.stat().st_size == 0:
        raise SurgeryError(f"{path} is empty.", "Give --data a file with text in it.")
    with explained(f"Cannot read {path}", _ACCEPTED):
        reader = getattr(datasets.IterableDataset, f"from_{_FORMATS[suffix]}")
        return reader(glob.escape(str(path.absolute())))


def _texts(
    batches: Iterable[dict[str, list[Any]]], wanted: str | None, source: str
) -> Iterator[str]:
    for batch in batches:
        wanted = _text_column(batch, wanted, source)
        for value in batch[wanted]:
            if not isinstance(value, str | None):
                raise SurgeryError(
                    f"Column `{wanted}` of {source} holds {type(value).__name__}, not text.",
                    "Name a column of text with --text-column.",
                )
            text = (value or "").removeprefix("\ufeff").replace("\r\n", "\n")
            if text.strip():
                yield text


def _text_column(batch: dict[str, list[Any]], wanted: str | None, source: str) -> str:
    if wanted in batch:
        return wanted
    named = [name for name in batch if name.strip().lower() == (wanted or "text").lower()]
    textual = [name for name, values in batch.items() if any(isinstance(v, str) for v in values)]
    candidates = named if named or wanted else textual
    if len(candidates) == 1:
        return candidates[0]
    cause = f"has no column `{wanted}`" if wanted else "has no single column of text"
    raise SurgeryError(
        f"{source} {cause}. Its columns are: {', '.join(batch)}.",
        "Name the one to read with --text-column.",
    )
