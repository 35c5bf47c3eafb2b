"""Where the work runs, and the fastest matrix products there. Solves run outside both contexts."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ffn_surgery.errors import SurgeryError, explained

# oneDNN first reorders the weights, which few rows do not repay.
_LEAST_ROWS = 128
_DEVICE_FILES = Path("/dev")


def default_device() -> str:
    """A machine whose GPU torch cannot use would be a hundred times slower, and seem to work."""
    if torch.cuda.is_available():
        return "cuda"
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in (
        "",
        "-1",
    ):
        raise SurgeryError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it.",
            "Install a build of torch that suits its driver, or give --device cpu.",
        )
    return "cpu"


def free_memory(device: torch.device) -> float:
    """In bytes. Main memory is planned apart, so a CPU has no limit here."""
    if device.type == "cpu":
        return math.inf
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info(device.index)[0]


def peak_memory(device: torch.device) -> int:
    return torch.accelerator.max_memory_allocated(device.index)


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def choose_device(name: str | None) -> torch.device:
    """The named device, or a CUDA GPU if there is one."""
    with explained(f"Cannot use the device `{name}`", "Give --device cpu, cuda or cuda:N."):
        device = torch.device(name or default_device())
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


def _cpu_has(*features: str) -> bool:
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(feature) for feature in features)


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """For running a model. Not bf16, in which the attention of some models goes badly wrong."""
    if device.type == "cuda":
        return _tensor_float()
    # The default library, MKL, leaves AVX-512 unused on AMD's processors.
    amd_with_avx512 = _cpu_has("avx512_f") and _cpu_has("sse4a")
    return _ThroughOneDNN() if device.type == "cpu" and amd_with_avx512 else nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _cpu_has("avx512_bf16", "amx_bf16")


def rough_products(device: torch.device) -> AbstractContextManager[Any]:
    """For gradient steps, whose own noise is far greater than bf16's."""
    native = has_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16) if native else fast_products(device)


@contextmanager
def _tensor_float() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class _ThroughOneDNN(TorchFunctionMode):
    """Runs linear layers as 1x1 convolutions, which is torch's one public way into oneDNN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and len(args) == 3:
            if func is functional.linear and _suits(*args):
                return _convolved(*args)
            if func is torch.addmm and _suits(args[1], args[2], args[0]):
                return _convolved(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    plain = weight.ndim == 2 and (bias is None or bias.ndim == 1)
    return plain and x.dtype == torch.float32 and x.numel() >= _LEAST_ROWS * x.shape[-1] > 0


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    channels_last = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    output = functional.conv2d(channels_last, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).contiguous()
