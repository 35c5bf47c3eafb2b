"""Tensors that live in temporary files, for data and models that do not fit in memory.

Each file is mapped into memory. Its tensors work like any others, and the system reads their pages
when they are used. The files have no name, so even a killed run leaves none behind.
"""

import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

from ffn_surgery.errors import writing
from ffn_surgery.runtime.memory import Trimmer

_STRETCH_BYTES = 16 << 20
_ALIGNMENT, _SMALLEST_FILE, _LARGEST_FILE = 64, 1 << 24, 1 << 32


def address_of(tensor: Tensor) -> int:
    """Views of one tensor share it."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


class Offload:
    """Without a folder everything stays in memory. Weights go to files only if `holds_weights`."""

    def __init__(self, folder: Path | None = None, holds_weights: bool = False) -> None:
        self.folder, self.holds_weights = folder, holds_weights
        self.trimmer = Trimmer()

    def store(self) -> "TensorStore":
        return TensorStore(self)

    def weight_store(self) -> "TensorStore":
        return TensorStore(self if self.holds_weights else IN_MEMORY)

    def joined(self, parts: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """On the CPU, the `cat` of every part's first tensor, of every second, and so on."""
        if self.folder is None:
            return [torch.cat([t.cpu() for t in column]) for column in zip(*parts, strict=True)]
        with ExitStack() as stack:
            files: list[IO[bytes]] = []
            for part in parts:
                files = files or [stack.enter_context(self.file()) for _ in part]
                for file, tensor in zip(files, part, strict=True):
                    self.write(file, tensor)
            return [
                torch.frombuffer(self.mapped(file), dtype=like.dtype).view(-1, *like.shape[1:])
                if file.tell()
                else like.cpu()
                for file, like in zip(files, part, strict=True)
            ]

    def gathered(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """`tensor[indices]`, a stretch at a time: a few scattered rows can map a whole file."""
        if self.folder is None or tensor.nbytes <= _STRETCH_BYTES:
            return tensor[indices]
        rows = tensor.new_empty(len(indices), *tensor.shape[1:])
        stretches = indices * tensor[0].nbytes // _STRETCH_BYTES
        for places in stretches.argsort().split(stretches.bincount().tolist()):
            rows[places] = tensor[indices[places]]
            self.trimmer.trim()
        return rows

    def file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.folder)

    def write(self, file: IO[bytes], tensor: Tensor) -> None:
        """Not through the map, where a full disk would kill the process with no message."""
        with writing(self.folder):
            file.write(bytes_of(tensor))
            file.flush()

    def mapped(self, file: IO[bytes]) -> mmap.mmap:
        pages = mmap.mmap(file.fileno(), 0)
        self.trimmer.watch(pages)
        return pages


IN_MEMORY = Offload()


class TensorStore:
    """For tensors with about the same lifetime: a file is freed when all its tensors are."""

    def __init__(self, offload: Offload) -> None:
        self._offload, self._size, self._used = offload, 0, 0

    def keep(self, tensor: Tensor) -> Tensor:
        """The same values on the CPU. In memory, that may be the tensor itself."""
        if self._offload.folder is None or not tensor.numel():
            return tensor.cpu()
        if self._used + tensor.nbytes > self._size:
            # Each file takes a descriptor, so they grow.
            self._size = max(tensor.nbytes, _SMALLEST_FILE, min(2 * self._size, _LARGEST_FILE))
            self._file, self._used = self._offload.file(), 0
            weakref.finalize(self, self._file.close)
            self._file.truncate(self._size)
            self._pages = self._offload.mapped(self._file)
        self._file.seek(offset := self._used)
        self._offload.write(self._file, tensor)
        self._used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        flat = torch.frombuffer(
            self._pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset
        )
        return flat.view(tensor.shape)

    def take_weights(self, module: nn.Module, dtype_of: Callable[[Tensor], torch.dtype]) -> None:
        """Those that are not yet on the CPU in their dtype."""
        for weight in module.parameters():
            if weight.dtype != (dtype := dtype_of(weight)) or not weight.is_cpu:
                weight.data = self.keep(weight.data.to(dtype))
