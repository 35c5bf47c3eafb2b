"""Tensors of encoded rows, put away until their batch is run."""

import secrets
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ffn_surgery.errors import writing
from ffn_surgery.runtime.progress import is_main_process

# Token ids are not worth a file. Pixels and sound are.
_MOST_BYTES_A_TOKEN = 16
_files: weakref.WeakValueDictionary[str, "_File"] = weakref.WeakValueDictionary()


class _File:
    """Any process may read it. It is deleted once the main process has no more use for it."""

    def __init__(self, path: str, shape: tuple[int, ...]) -> None:
        self.path, self.shape, _files[path] = path, shape, self
        if is_main_process() and not get_worker_info():
            weakref.finalize(self, Path(path).unlink, missing_ok=True)

    def __reduce__(self) -> Any:
        return _received, (self.path, self.shape)


def _received(path: str, shape: tuple[int, ...]) -> _File:
    return _files.get(path) or _File(path, shape)


def stored(value: Any, tokens: int, folder: Path) -> Any:
    """A tensor as something smaller that still has its `shape`. Anything else stays as it is."""
    if not torch.is_tensor(value):
        return value
    if value.nbytes <= _MOST_BYTES_A_TOKEN * tokens:
        return value.numpy().copy()
    with writing(folder):
        np.save(path := folder / f"{secrets.token_hex(12)}.npy", value.numpy(), allow_pickle=False)
    return _File(str(path), tuple(value.shape))


def loaded(value: Any) -> Any:
    value = np.load(value.path, allow_pickle=False) if isinstance(value, _File) else value
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
