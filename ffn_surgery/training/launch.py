"""Join the processes that `accelerate launch` started, and refuse layouts that are not run."""

import atexit
import os
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from ffn_surgery.errors import SurgeryError, explained

_SHARDING_SWITCHES = "FSDP", "DEEPSPEED", "MEGATRON_LM"
# The other processes wait while the first one saves and checks the model.
_LONGEST_WAIT = timedelta(hours=1)


def _launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def require_one_process(command: str) -> None:
    if _launched_processes() > 1:
        raise SurgeryError(
            f"`{command}` runs in one process, and {_launched_processes()} were launched.",
            f"Run `python -m ffn_surgery {command}` without a launcher.",
        )


def join(device: str | None) -> Accelerator:
    # Some of these layouts quietly fall back to another, so the request itself is refused.
    for switch in _SHARDING_SWITCHES:
        if os.environ.get(f"ACCELERATE_USE_{switch}", "").lower() in ("true", "1"):
            raise SurgeryError(
                f"accelerate is set up for {switch}, and this release recovers with DDP only.",
                "Launch with `accelerate launch --multi_gpu` and no sharding options.",
            )
    if device not in (None, "cpu", "cuda"):
        raise SurgeryError(
            f"`recover` cannot be given the device `{device}`: accelerate assigns devices.",
            "Give --device cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES.",
        )
    # Unrouted experts and idle cross-attention get no gradient in a step.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
    group = InitProcessGroupKwargs(backend=None, timeout=_LONGEST_WAIT)
    on_cpu = device == "cpu" or not torch.cuda.is_available()
    with explained("accelerate cannot start", "Check the launcher's options and `accelerate env`."):
        accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=[ddp, group])
    if device and accelerator.device.type != device:
        raise SurgeryError(f"There is no `{device}` device to use.", "Leave out --device.")
    if accelerator.num_processes > 1:
        atexit.register(accelerator.state.destroy_process_group)
    if accelerator.num_processes != _launched_processes():
        raise SurgeryError(
            f"{_launched_processes()} processes were launched, but accelerate joined "
            f"{accelerator.num_processes}.",
            "Check `accelerate env`; on CPUs, set ACCELERATE_USE_CPU=true.",
        )
    return accelerator
