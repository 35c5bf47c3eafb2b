"""The processes that share a piece of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def share(self, jobs: Sequence[Job]) -> Sequence[Job]:
        return jobs[self.rank :: self.size]

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """Each process does its share, and each gets all of the results, in order."""
        mine = [work(job) for job in self.share(jobs)]
        if self.size == 1:
            return mine
        shares: list[Any] = [None] * self.size
        distributed.all_gather_object(shares, mine)
        return [shares[index % self.size][index // self.size] for index in range(len(jobs))]


SOLO = Team()
