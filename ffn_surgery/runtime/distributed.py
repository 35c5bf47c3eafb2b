"""The processes that share a piece of work. All of them make the same calls, in the same order."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from ffn_surgery.errors import SurgeryError


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except (SurgeryError, OSError) as error:
        return None, error


@dataclass(frozen=True)
class World:
    """A sharded model must run as often in one process as in any other.

    So `map` keeps the processes `in_step`, or it works inside `apart`, which lifts that need.
    """

    rank: int = 0
    size: int = 1
    device: str = "cpu"
    in_step: bool = False
    apart: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard[Job](self, jobs: Sequence[Job]) -> Sequence[Job]:
        return jobs[self.rank :: self.size]

    def fillers[Job](self, jobs: Sequence[Job]) -> Sequence[Job]:
        """What makes this process's share as long as the longest."""
        return jobs[:1] if len(self.shard(jobs)) * self.size < len(jobs) else ()

    def all_gather[Result](self, work: Callable[[], Result]) -> list[Result]:
        """Every process's result. A fault that one meets is raised in all, so that none waits."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        distributed.all_gather_object(outcomes, _attempt(work))
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def on_main[Result](self, work: Callable[[], Result]) -> Result:
        """The main process does the work, and all get its result or its fault."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [_attempt(work) if self.is_main else None]
        distributed.broadcast_object_list(outcome)
        result, error = outcome[0]
        if error:
            raise error
        return result

    def map[Job, Result](self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Each process does its share, and each gets all of the results, in order."""
        mine = [*self.shard(jobs), *(self.fillers(jobs) if self.in_step else ())]
        with self.apart():
            shares = self.all_gather(lambda: [work(job) for job in mine])
        return self.in_order(shares, len(jobs))

    def in_order[Result](self, shares: Sequence[Sequence[Result]], jobs: int) -> list[Result]:
        return [shares[index % self.size][index // self.size] for index in range(jobs)]

    def stream(
        self, mine: Iterator[Sequence[Tensor]], to_all: bool = True
    ) -> Iterator[Sequence[Tensor]]:
        """As `map`, for float32 tensors too large to hold together, or to pickle. `mine` gives this
        process's. They arrive on the CPU, and unless `to_all`, only in the main process.
        """
        held: Sequence[Tensor] | None = None

        def shapes() -> list[torch.Size] | None:
            nonlocal held
            held = next(mine, None)
            return None if held is None else [each.shape for each in held]

        while (announced := self.all_gather(shapes)) != [None] * self.size:
            for rank, sizes in enumerate(announced):
                if sizes is not None and (to_all or self.is_main or rank == self.rank):
                    own = held if rank == self.rank else None
                    passed = self._passed(own, sizes, rank, to_all)
                    yield from [passed] if to_all or self.is_main else ()

    def _passed(
        self, own: Sequence[Tensor] | None, shapes: Sequence[torch.Size], rank: int, to_all: bool
    ) -> list[Tensor]:
        """What the process of that rank has: `own`, if that is this one."""
        counts = [shape.numel() for shape in shapes]
        if own is not None and (self.size == 1 or not (rank or to_all)):
            return [each.cpu() for each in own]
        flat = torch.empty(sum(counts), device=self.device)
        if own is not None:
            flat = torch.cat([each.to(flat).flatten() for each in own])
        if to_all:
            distributed.broadcast(flat, rank)
        elif own is None:
            distributed.recv(flat, rank)
        else:
            distributed.send(flat, 0)
            return []
        return [part.view(s) for part, s in zip(flat.cpu().split(counts), shapes, strict=True)]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total.to(tensor.device)


ONE_PROCESS = World()
