"""Finished work, kept on disk so that a run which was killed does not repeat it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ffn_surgery.errors import explained, writing
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.offload import bytes_of
from ffn_surgery.runtime.ownership import remove_ours, require_ours, tensors_named
from ffn_surgery.runtime.progress import log

type Entry = dict[str, Tensor]

_FORMAT_VERSION = "1"


class StepCache:
    """An entry is named by a hash of all that it depends on, so a stale one is never used."""

    def __init__(self, folder: Path | None = None, world: World = ONE_PROCESS) -> None:
        self.folder, self._world = folder, world
        if folder:
            require_ours(folder, Path.is_dir)
        self._hash = hashlib.sha256(_FORMAT_VERSION.encode())

    def depends_on(self, *facts: object) -> None:
        """From now on, entries are those of a run that had these tensors and values too."""
        for leaf in tree_leaves(facts):
            if isinstance(leaf, Tensor):
                self._hash.update(bytes_of(leaf))
            self._hash.update(repr(getattr(leaf, "shape", leaf)).encode())

    def _path(self, name: str) -> Path | None:
        key = hashlib.sha256(self._hash.digest() + name.encode()).hexdigest()[:24]
        return self.folder and self.folder / f"{key}.safetensors"

    def has(self, name: str) -> bool:
        path = self._path(name)
        return path is not None and self._world.on_main(path.is_file)

    def load_or_compute(self, name: str, work: Callable[[], Entry]) -> Entry:
        """What `work` returns, or returned in an earlier run. The first process's is kept."""
        if (path := self._path(name)) is None:
            return work()
        if self.has(name):
            log(f"Resuming: {name} is done already")
            with explained(f"{path} is damaged", "Delete it, and run this again."):
                return {part: tensor.clone() for part, tensor in load_file(path).items()}
        entry = work()
        self._world.on_main(lambda: self._write(entry, path))
        return entry

    def _write(self, entry: Entry, path: Path) -> None:
        with writing(self.folder):
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_suffix(".unfinished")
            tensors = {part: tensor.contiguous() for part, tensor in entry.items()}
            save_file(tensors, unfinished, {"format_version": _FORMAT_VERSION})
            unfinished.replace(path)

    def discard(self) -> None:
        if self.folder:
            remove_ours(self.folder, tensors_named(r"[0-9a-f]{24}\.(safetensors|unfinished)"))
