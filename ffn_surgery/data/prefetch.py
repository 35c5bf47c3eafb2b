"""Share the encoding of rows between processes, and between the workers of each."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from multiprocessing import current_process
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ffn_surgery.runtime.distributed import ONE_PROCESS, World, processes_here

_ROWS_IN_A_JOB, _JOBS_AHEAD, _MOST_WORKERS = 8, 16, 8


def spare_workers(device: torch.device, world: World = ONE_PROCESS) -> int:
    """On a CPU, the model needs every core. Workers are forked, which only Linux does safely."""
    if device.type == "cpu" or sys.platform != "linux" or current_process().daemon:
        return 0
    # All look equally far ahead, since they fetch their rows together.
    cores = min(world.all_gather(lambda: len(os.sched_getaffinity(0)) // processes_here()))
    return max(0, min(_MOST_WORKERS, cores - 1))


class _Jobs(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, rows: Any) -> list[Any]:
        return [*map(self.work, rows)]


def _outlive_a_stop(worker: int) -> None:
    """A scheduler signals every process, and the run must still save. So only its signal counts."""

    def wait() -> None:
        while signal.sigwaitinfo(signals).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, signals := {signal.SIGTERM, signal.SIGUSR1})
    threading.Thread(target=wait, daemon=True).start()


def prefetched[Item, Result](
    work: Callable[[Item], Result], rows: Iterable[Item], world: World, workers: int = 0
) -> Generator[Result]:
    """`map(work, rows)`, in every process. Only the main one reads `rows`, and each does its share.

    Workers go on ahead while the caller trains. `work` returns its faults, and does not raise them.
    """
    remaining, at_once = iter(rows), _ROWS_IN_A_JOB * world.size
    jobs = map(world.shard, iter(lambda: world.on_main(lambda: [*islice(remaining, at_once)]), []))
    # Through a pipe, since a container may have next to no shared memory.
    ahead: dict[str, Any] = {"collate_fn": pickle.dumps, "prefetch_factor": _JOBS_AHEAD}
    ahead |= {"multiprocessing_context": "fork", "worker_init_fn": _outlive_a_stop}
    for done in DataLoader(
        _Jobs(work),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        generator=torch.Generator(),
        **ahead if workers else {"collate_fn": list},
    ):
        shares = world.all_gather(lambda: pickle.loads(done) if workers else done)  # noqa: B023
        yield from world.in_order(shares, sum(map(len, shares)))
