"""Where the work runs, and how weights are rounded for storage."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ffn_surgery.errors import explained


def choose_device(name: str | None) -> torch.device:
    """The named device, or a CUDA GPU if there is one."""
    with explained(f"Cannot use the device `{name}`", "Give --device cpu, cuda or cuda:N."):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device, dtype=torch.float64).item()
    return device


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Saturated gates give numbers under 1e-38, on which a CPU is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@torch.no_grad()
def round_to(module: nn.Module, dtype: torch.dtype) -> None:
    """Give float32 weights the values that they will have once stored in `dtype`."""
    if dtype != torch.float32:
        for weight in module.parameters():
            weight.copy_(weight.to(dtype))
