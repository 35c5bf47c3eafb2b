"""Each weight has one process that owns it: that alone keeps its optimizer state and works out its
update. So state and work are divided in any layout, and no result depends on the layout.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from ffn_surgery.runtime.distributed import World
from ffn_surgery.training.shards import local


class Owners:
    """In a wave, the process of each rank owns the weight at that place. They are alike in size."""

    def __init__(self, weights: Mapping[str, Tensor], world: World) -> None:
        self._weights, self._world = weights, world
        by_size = sorted(weights, key=lambda name: (-weights[name].numel(), weights[name].shape))
        self._waves = [*batched(by_size, world.size)]
        self.mine = world.shard(by_size)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, for the weights that this process owns."""
        for wave in self._waves:
            yield from self._gathered(wave)

    def updates(self, work: Callable[[str, Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """For every weight, this process's rows of its owner's `work(name, whole gradient)`."""
        for wave in self._waves:
            whole = [work(*owned) for owned in self._gathered(wave)]
            yield from zip(wave, self._scattered(wave, whole), strict=True)

    def _is_sharded(self, wave: Sequence[str]) -> bool:
        return isinstance(self._weights[wave[0]], DTensor)

    def _gathered(self, wave: Sequence[str]) -> list[tuple[str, Tensor]]:
        gradients = {name: local(self._weights[name].grad) for name in wave}
        owned = self._world.shard(wave)
        if not self._is_sharded(wave):
            return [(name, gradients[name]) for name in owned]
        sent = torch.cat([each.flatten() for each in gradients.values()])
        received = _exchanged(sent, *self._sizes(wave))
        return [(name, received.view(self._weights[name].shape)) for name in owned]

    def _scattered(self, wave: Sequence[str], whole: Sequence[Tensor]) -> Sequence[Tensor]:
        rows = [local(self._weights[name]) for name in wave]
        if self._world.size == 1:
            return whole
        if not self._is_sharded(wave):
            updates = [torch.empty_like(each) for each in rows]
            for rank, update in enumerate(updates):
                distributed.broadcast(
                    update.copy_(whole[0]) if rank == self._world.rank else update, rank
                )
            return updates
        held, owned = self._sizes(wave)
        received = _exchanged(whole[0].flatten() if whole else rows[0].new_zeros(0), owned, held)
        return [part.view_as(like) for part, like in zip(received.split(held), rows, strict=False)]

    def _sizes(self, wave: Sequence[str]) -> tuple[list[int], list[int]]:
        """By rank: how much of its weight is held here, and how much of ours it holds."""
        size = self._world.size
        held = [local(self._weights[name]).numel() for name in wave]
        # FSDP2 deals rows as `torch.chunk` does.
        shapes = [self._weights[name].shape for name in self._world.shard(wave)]
        owned = [c.numel() for s in shapes for c in torch.empty(s, device="meta").chunk(size)]
        return held + [0] * (size - len(held)), owned + [0] * (size - len(owned))


def _exchanged(sent: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
    received = sent.new_empty(sum(from_each))
    distributed.all_to_all_single(received, sent, from_each, to_each)
    return received
