"""Join the processes that `accelerate launch` started, and refuse layouts that are not run."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import patch_environment
from torch import distributed

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.runtime.device import choose_device, default_device
from ffn_surgery.runtime.distributed import World, launched_processes

_USE_A_CONFIG = "Launch with --config_file configs/accelerate/ddp.yaml or fsdp2.yaml."
_NOT_RUN = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "tensor, context or hybrid parallelism",
    "FSDP_OFFLOAD_PARAMS": "offloading to the CPU",
}
# The other processes wait while the first one reads the data, or saves and checks the model.
_LONGEST_WAIT = timedelta(hours=2)


def _switched_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


@dataclass(frozen=True)
class Cluster:
    """What the launcher asked for."""

    accelerator: Any
    world: World
    sharded: bool
    bfloat16: bool
    checkpoints_activations: bool
    compiles: bool

    @property
    def device(self) -> torch.device:
        return torch.device(self.world.device)

    @property
    def layout(self) -> Literal["one process", "DDP", "FSDP2"]:
        return "FSDP2" if self.sharded else "DDP" if self.world.size > 1 else "one process"

    @property
    def precision(self) -> Literal["float32", "bfloat16"]:
        return "bfloat16" if self.bfloat16 else "float32"


def _refuse_what_is_not_run(device: str | None) -> None:
    """Some of these quietly fall back to another layout, so the request itself is refused."""
    asked = [name for switch, name in _NOT_RUN.items() if _switched_on(switch)]
    if _switched_on("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION") != "2":
        asked.append("the first FSDP, not FSDP2")
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) not in ("no", "bf16"):
        raise SurgeryError(
            f"accelerate is set up for {precision}.", "Launch with --mixed_precision bf16 or no."
        )
    if asked:
        raise SurgeryError(f"accelerate is set up for {asked[0]}, which is not run.", _USE_A_CONFIG)
    if device not in (None, "cpu", "cuda") and launched_processes() > 1:
        raise SurgeryError(
            f"The device cannot be `{device}`: accelerate assigns devices.",
            "Give --device cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES.",
        )


@contextmanager
def joined(
    device: str | None, trackers: Sequence[str] = (), logs: Path | None = None
) -> Iterator[Cluster]:
    _refuse_what_is_not_run(device)
    asks_to_shard = _switched_on("ACCELERATE_USE_FSDP")
    # Sharding is done here, in one way on any device. Told of it, accelerate would run DDP on a
    # CPU, and transformers would leave all but the first process's weights unread.
    with patch_environment(accelerate_use_fsdp="false"):
        group = InitProcessGroupKwargs(backend=None, timeout=_LONGEST_WAIT)
        chosen = choose_device(device) if launched_processes() == 1 else None
        on_cpu = (chosen.type if chosen else device or default_device()) != "cuda"
        with explained("accelerate cannot start", "Check the launcher's options."):
            accelerator = Accelerator(
                cpu=on_cpu, kwargs_handlers=[group], log_with=[*trackers] or None, project_dir=logs
            )
        size = accelerator.num_processes
        if not chosen and device and accelerator.device.type != device:
            raise SurgeryError(f"There is no `{device}` device to use.", "Leave out --device.")
        if size != launched_processes():
            raise SurgeryError(
                f"{launched_processes()} processes were launched, but accelerate joined {size}.",
                "Check `accelerate env`; on CPUs, set ACCELERATE_USE_CPU=true.",
            )
        place = str(chosen or ("cpu" if on_cpu else accelerator.device))
        yield Cluster(
            accelerator,
            World(accelerator.process_index, size, place),
            sharded=asks_to_shard and size > 1,
            bfloat16=accelerator.mixed_precision == "bf16",
            checkpoints_activations=_switched_on("FSDP_ACTIVATION_CHECKPOINTING"),
            compiles=os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO").upper() != "NO",
        )
        # Only after a clean end. Otherwise it would wait for peers that are stuck in a collective,
        # and the launcher could not see the failure and stop them.
        if size > 1:
            atexit.register(_leave)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
