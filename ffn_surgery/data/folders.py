"""The rows of a local folder: of data files, or of images or audio."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ffn_surgery.config import DataOptions
from ffn_surgery.data.files import Row, file_rows, format_of, with_paths
from ffn_surgery.data.media import kind_of_file
from ffn_surgery.errors import SurgeryError
from ffn_surgery.progress import log

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NOT_DATA = "readme", "license", "licence", "notice", "sources", "dataset_info", "dataset_infos"


def usual_name(split: str) -> str:
    return next((name for name, others in _SPLITS.items() if split.lower() in others), split)


def choose_split(available: list[str], options: DataOptions) -> str:
    """--split under any of its usual names, or else the command's usual split, or the only one."""
    if options.split is None and len(available) == 1:
        return available[0]
    wanted = [options.split] if options.split else options.usual_splits
    for split in wanted:
        synonyms = _SPLITS.get(usual_name(split), ())
        if found := next((name for name in (split, *synonyms) if name in available), None):
            if options.split is None:
                log(f"Reading the split `{found}`; --split chooses another.")
            return found
    raise SurgeryError(
        f"{options.data} has no split `{wanted[0]}`.",
        f"Give --split with one of: {', '.join(available)}.",
    )


def files_of_split(folder: Path, options: DataOptions, media: bool) -> list[Path]:
    """The folder's data files. Their names, or those of their folders, may divide them."""
    files = [path for path in _walk(folder) if format_of(path) or (media and _is_media(path))]
    files = [path for path in files if path.stem.lower() not in _NOT_DATA]
    # A picture's own name says nothing of a split, and `train` may be one class among others.
    tops = {path.relative_to(folder).parts[0] for path in files if path.parent != folder}
    by_class = any(map(_is_media, files)) and len([t for t in tops if not _split_in([t])]) > 1

    def split_of(path: Path) -> str | None:
        parts = path.relative_to(folder).parts
        return None if by_class else _split_in(parts[:-1] if _is_media(path) else parts)

    splits = {path: split_of(path) for path in files}
    # A metadata file above the splits describes them all. Other files train, if none say they do.
    if "train" not in splits.values():
        splits |= {path: "train" for path in files if not splits[path] and not _is_metadata(path)}
    if not (available := [name for name in _SPLITS if name in splits.values()]):
        return files
    chosen = choose_split(available, options)
    return [p for p in files if splits[p] == chosen or (not splits[p] and _is_metadata(p))]


def media_rows(files: list[Path]) -> Iterator[Row] | None:
    """One row for each picture or clip, or None if these files have none."""
    media = [path for path in files if _is_media(path)]
    if not media:
        return None
    if metadata := [path for path in files if _is_metadata(path)]:
        return _described(metadata, set(media))
    in_classes = len({path.parent for path in media}) > 1
    return ({"file": path} | ({"label": path.parent.name} if in_classes else {}) for path in media)


def _described(metadata: list[Path], media: set[Path]) -> Iterator[Row]:
    for path in metadata:
        for stored in file_rows(path):
            row = with_paths(stored, path.parent)
            named = [value for value in row.values() if isinstance(value, Path)]
            in_another_split = named and named[0] not in media and named[0].is_file()
            if not in_another_split:
                yield row


def _walk(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(root, name) for name in sorted(names) if not name.startswith((".", "_")))


def _split_in(parts: tuple[str, ...] | list[str]) -> str | None:
    words = re.split(r"[^a-z]+", " ".join(parts).lower())
    return next((split for word in words for split in _SPLITS if word in _SPLITS[split]), None)


def _is_media(path: Path) -> bool:
    return kind_of_file(path.name) is not None


def _is_metadata(path: Path) -> bool:
    return path.stem.lower() == "metadata"
