"""The processes that share a piece of work. All of them make the same calls, in the same order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from ffn_surgery.errors import SurgeryError


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except (SurgeryError, OSError) as error:
        return None, error


@dataclass(frozen=True)
class Team:
    """A sharded model must run as often in one process as in any other.

    So `map` keeps the processes `in_step`, or it works inside `apart`, which lifts that need.
    """

    rank: int = 0
    size: int = 1
    device: str = "cpu"
    in_step: bool = False
    apart: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share[Job](self, jobs: Sequence[Job]) -> Sequence[Job]:
        return jobs[self.rank :: self.size]

    def fillers[Job](self, jobs: Sequence[Job]) -> Sequence[Job]:
        """What makes this process's share as long as the longest."""
        return jobs[:1] if len(self.share(jobs)) * self.size < len(jobs) else ()

    def each[Result](self, work: Callable[[], Result]) -> list[Result]:
        """Every process's result. A fault that one meets is raised in all, so that none waits."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        distributed.all_gather_object(outcomes, _attempt(work))
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def first[Result](self, work: Callable[[], Result]) -> Result:
        """The first process does the work, and all get its result or its fault."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [_attempt(work) if self.leads else None]
        distributed.broadcast_object_list(outcome)
        result, error = outcome[0]
        if error:
            raise error
        return result

    def map[Job, Result](self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Each process does its share, and each gets all of the results, in order."""
        mine = [*self.share(jobs), *(self.fillers(jobs) if self.in_step else ())]
        with self.apart():
            shares = self.each(lambda: [work(job) for job in mine])
        return self.in_order(shares, len(jobs))

    def in_order[Result](self, shares: Sequence[Sequence[Result]], jobs: int) -> list[Result]:
        return [shares[index % self.size][index // self.size] for index in range(jobs)]

    def stream[Result](self, mine: Iterator[Result]) -> Iterator[Result]:
        """As `map`, for results too large to hold together. `mine` gives this process's."""
        while results := [each for each in self.each(lambda: next(mine, None)) if each is not None]:
            yield from results

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total.to(tensor.device)


SOLO = Team()
