"""Tensors whose rows may be spread over processes, and files that hold them for any number."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from ffn_surgery.runtime.distributed import World


class Owned(NamedTuple):
    """A whole tensor that only this process has."""

    tensor: Tensor


def local(tensor: Any) -> Tensor:
    """This process's rows, as a view."""
    tensor = (tensor.tensor if isinstance(tensor, Owned) else tensor).detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def norms(tensors: Sequence[Tensor], order: int, world: World) -> Tensor:
    """Of each whole tensor. All of the tensors are sharded, or none is."""
    # Some of torch's kernels take no empty tensor, which a process's share can be.
    shares = [local(each) if local(each).numel() else local(each).new_zeros(1) for each in tensors]
    sums = torch.stack(torch._foreach_norm(shares, order)).double() ** order
    return (world.all_reduce(sums) if isinstance(tensors[0], DTensor) else sums) ** (1 / order)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _part(tensors: Mapping[str, Tensor | Owned], world: World) -> dict[str, Tensor]:
    """The first process writes what all of them have."""
    return {
        name: local(tensor)
        for name, tensor in tensors.items()
        if world.is_main or isinstance(tensor, DTensor | Owned)
    }


def part_bytes(tensors: Mapping[str, Tensor | Owned], world: World) -> int:
    return sum(each.nbytes for each in _part(tensors, world).values())


def write_part(tensors: Mapping[str, Tensor | Owned], path: Path, world: World) -> bool:
    """Whether there was anything to write."""
    if mine := {name: each.contiguous() for name, each in _part(tensors, world).items()}:
        save_file(mine, path)
        sync(path)
    return bool(mine)


@torch.no_grad()
def read_parts(paths: Sequence[Path], tensors: Mapping[str, Tensor | Owned]) -> None:
    """Fill each tensor with its rows. A whole tensor is the parts' rows, in the order given."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        names = [set(file.keys()) for file in files]
        for name, given in tensors.items():
            tensor = given.tensor if isinstance(given, Owned) else given
            parts = [f.get_slice(name) for f, has in zip(files, names, strict=True) if name in has]
            shapes = [part.get_shape() for part in parts]
            whole = [sum(shape[0] for shape in shapes), *shapes[0][1:]] if shapes else None
            if whole != list(tensor.shape):
                raise ValueError(f"{name} has the shape {whole}, not {list(tensor.shape)}")
            rows, start = local(tensor), -_first_row(tensor)
            for part, (count, *_) in zip(parts, shapes, strict=True):
                low, high = max(0, start), min(len(rows), start + count)
                if low < high:
                    rows[low:high] = part[low - start : high - start]
                start += count


def _first_row(tensor: Tensor) -> int:
    """FSDP2 deals rows as `torch.chunk` does."""
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    return -(-len(tensor) // mesh.size()) * mesh.get_local_rank()
