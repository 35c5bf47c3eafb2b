"""The files of a local folder that a command reads, and the rows that pictures or clips make."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Self

from ffn_surgery.config import DataOptions
from ffn_surgery.data.files import Row, file_rows, format_of, with_paths
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.lines import first_rows
from ffn_surgery.data.media import is_media, kind_of_file
from ffn_surgery.data.splits import SPLITS, choose_split, split_named, splits_of
from ffn_surgery.errors import SurgeryError

_NOTES = "readme", "license", "licence", "notice", "sources", "dataset_info", "dataset_infos"
_UNLISTED = "the metadata file does not list it"
_LITTER = "__MACOSX", "__pycache__"


@dataclass(frozen=True)
class Folder:
    """One split. If it has `media`, its `tables` describe them. `others` are of other splits."""

    root: Path
    tables: list[Path]
    media: list[Path]
    others: list[Path]

    @classmethod
    def read(cls, root: Path, options: DataOptions, wants_media: bool, left_out: LeftOut) -> Self:
        def kept(files: Iterable[Path], keeps: Callable[[Path], object], why: str) -> list[Path]:
            verdicts = {path: keeps(path) for path in files}
            for path in (path for path in verdicts if not verdicts[path]):
                left_out.file(path, why)
            return [path for path in verdicts if verdicts[path]]

        files = kept(
            files_under(root, left_out),
            lambda path: format_of(path) or (wants_media and _is_media(path)),
            "it is of a kind that this model cannot be given",
        )
        files = kept(files, lambda path: not _is_note(path), "it is a note, such as a README")
        splits = splits_of(files, len(root.parts))
        if media := list(filter(_is_media, files)):
            divided = (path for path in files if splits[path])
            if not any(map(splits.get, media)) and any(map(_lists_media, islice(divided, 3))):
                # train.csv and test.csv say which of the pictures are in which.
                files = [path for path in files if not _is_media(path)]
            else:
                files = kept(files, _is_media_or_metadata, "it is not a metadata file")
        # A metadata file above the splits describes them all. Others train, if none say they do.
        if "train" not in map(splits.get, files):
            splits |= {p: "train" for p in files if not splits[p] and not _is_metadata(p)}
        if available := [name for name in SPLITS if name in map(splits.get, files)]:
            chosen = choose_split(available, options)
            files = kept(
                files, lambda p: splits[p] or _is_metadata(p), "it is in none of the splits"
            )
            files = kept(files, lambda p: splits[p] in (chosen, None), "it is in another split")
        else:
            chosen = None
        others = [path for path in media if splits[path] != chosen]
        if media := list(filter(_is_media, files)):
            return cls(root, list(filter(_is_metadata, files)), media, others)

        sizes = {path: path.stat().st_size for path in files}
        totals: Counter[str | None] = Counter()
        for path, size in sizes.items():
            totals[format_of(path)] += size
        if totals.total():
            main = max(totals, key=totals.__getitem__)
            files = kept(files, sizes.get, "it is empty")
            files = kept(files, lambda p: format_of(p) == main, f"most of the data is {main}")
        return cls(root, files, [], [])

    def media_rows(self, skipped: Counter[str]) -> Iterator[Row]:
        """One row for each picture or clip."""
        if self.tables:
            return self._described(skipped)
        classes = {*map(self._class_of, (*self.media, *self.others))}
        if len(classes) == 1 == len({path.parent for path in self.media}):
            return ({"file": path} for path in self.media)
        return ({"file": path, "label": self._class_of(path)} for path in self.media)

    def _class_of(self, path: Path) -> str:
        """Its folder's name, but for cat/train/ beside cat/test/."""
        *outer, inner = ("", *path.parts[len(self.root.parts) : -1])
        is_split = self.others and split_named(inner) and not any(map(split_named, outer))
        return outer[-1] if is_split else inner

    def _described(self, skipped: Counter[str]) -> Iterator[Row]:
        resolved = cache(Path.resolve)

        def real(path: Path) -> Path:
            return resolved(path.parent) / path.name

        unlisted, others = {*map(real, self.media)}, {*map(real, self.others)}
        for table in self.tables:
            for stored in file_rows(table):
                row = with_paths(stored, table.parent)
                named = [real(value) for value in row.values() if isinstance(value, Path)]
                unlisted.difference_update(named)
                if not (named and named[0] in others):
                    yield row
        skipped[_UNLISTED] += len(unlisted)


def _is_media(path: Path) -> bool:
    return kind_of_file(path.name) is not None


def _lists_media(table: Path) -> bool:
    """Whether its first rows hold pictures or clips, or name ones that are there."""
    with suppress(SurgeryError):
        rows = (with_paths(row, table.parent) for row in first_rows(file_rows(table)))
        cells = (cell for row in rows for cell in row.values() if is_media(cell))
        return any(not isinstance(cell, Path) or cell.is_file() for cell in cells)
    return False


def _is_metadata(path: Path) -> bool:
    return path.name.lower().partition(".")[0] == "metadata" and not _is_media(path)


def _is_media_or_metadata(path: Path) -> bool:
    return _is_media(path) or _is_metadata(path)


def _is_note(path: Path) -> bool:
    """Spark leaves _SUCCESS beside its files. Cameras name pictures _DSC0001.JPG."""
    name = path.stem.lower()
    return not _is_media(path) and (name in _NOTES or (name.startswith("_") and not path.suffix))


def files_under(root: Path, left_out: LeftOut) -> list[Path]:
    """Each once. Links are followed last, so a folder is known by its own path if it has one."""
    real_root = root.resolve()
    files: list[Path] = []
    seen, waiting = {*real_root.parents}, deque([root])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            left_out.file(folder, "it links to a folder that is read already, or to one above")
            continue
        seen.add(real)
        entries = os.scandir(folder) if _is_open(folder, left_out) else ()
        for entry in sorted(entries, key=lambda entry: entry.name):
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name in _LITTER:
                left_out.file(path, "it is hidden")
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(path)
            elif entry.is_file(follow_symlinks=False) or path.is_file():
                files.append(path)
            elif path.is_dir():
                waiting.append(path)
            else:
                left_out.file(path, "it is a broken link, or no ordinary file")
    return sorted(files, key=lambda path: (path.parent.parts, path.name))


def _is_open(folder: Path, left_out: LeftOut) -> bool:
    if not (allowed := os.access(folder, os.R_OK | os.X_OK)):
        left_out.file(folder, "it is a folder that may not be read")
    return allowed
