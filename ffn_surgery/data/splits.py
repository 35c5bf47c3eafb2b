"""Which split a file belongs to, and which split a command reads."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from ffn_surgery.config import DataOptions
from ffn_surgery.data.media import kind_of_file
from ffn_surgery.errors import SurgeryError
from ffn_surgery.runtime.progress import log

SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
# What may stand beside a split's name, with any numbers: train-00000-of-00004, dev-v1.1, test_set.
_FILLERS = {"of", "v", "part", "shard", "split", "set", "data"}


def split_named(name: str) -> str | None:
    return next((split for split, names in SPLITS.items() if name.lower() in names), None)


def choose_split(available: Sequence[str], options: DataOptions) -> str:
    """--split under any of its usual names, or else the command's usual split, or the only one."""
    if options.split is None and len(available) == 1:
        return available[0]
    wanted = [options.split] if options.split else options.usual_splits
    for split in wanted:
        synonyms = SPLITS.get(split_named(split) or "", ())
        if found := next((name for name in (split, *synonyms) if name in available), None):
            if options.split is None:
                log(f"Reading the split `{found}`; --split chooses another.")
            return found
    raise SurgeryError(
        f"{options.data} has no split `{wanted[0]}`.",
        f"Give --split with one of: {', '.join(available)}.",
    )


def splits_of(files: Sequence[Path], depth: int) -> dict[Path, str | None]:
    """By the parts of each path from `depth` on. The outermost that names a split decides."""
    found: dict[Path, str | None] = {}
    folders, tables = defaultdict(list), defaultdict(list)
    for path in files:
        if len(path.parts) > depth + 1:
            folders[path.parts[depth]].append(path)
        elif kind_of_file(path.name):
            # A picture's own name says nothing of a split.
            found[path] = None
        else:
            tables[path.suffix.lower()].append(path)
    for alike in tables.values():
        named = _among([_stem(path) for path in alike])
        found |= {path: named.get(_stem(path)) for path in alike}
    named = _among(folders)
    if _train_is_a_class(named, folders, depth):
        named = {}
    for name, inside in folders.items():
        found |= (
            dict.fromkeys(inside, named[name]) if name in named else splits_of(inside, depth + 1)
        )
    return found


def _stem(path: Path) -> str:
    return re.sub(r"(?i)(\.(jsonl?|[ct]sv|txt))?\.\w+$", "", path.name)


def _among(names: Collection[str]) -> dict[str, str]:
    """The neighbours that are splits. A word in a longer name counts only if they are clearly
    divided, as imdb_train and imdb_test are, and night_train and harbour are not.
    """
    marked, plain = {}, set()
    for name in names:
        words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLERS]
        rest = tuple(word for word in words if not split_named(word))
        if split := next(filter(None, map(split_named, words)), None):
            marked[name] = split, rest
        else:
            plain.add(rest)
    twins = defaultdict(set)
    for split, rest in marked.values():
        twins[rest if plain else ()].add(split)
    divided = any(len(splits) > 1 for splits in twins.values())
    return {
        name: split
        for name, (split, rest) in marked.items()
        if divided or not rest or (rest in plain and split != "train")
    }


def _train_is_a_class(named: dict[str, str], folders: dict[str, list[Path]], depth: int) -> bool:
    """As it is beside bus/ and car/, with no other split in sight."""
    with_pictures = {
        name
        for name, inside in folders.items()
        if any(len(path.parts) == depth + 2 and kind_of_file(path.name) for path in inside)
    }
    return {*named.values()} == {"train"} and named.keys() < with_pictures
