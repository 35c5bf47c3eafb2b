"""Make the most of rows that are few, or very unequal in weight."""

from collections.abc import Iterator

import torch

from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows
from ffn_surgery.scratch import IN_MEMORY, Scratch

_ROWS_PER_UNIT = 12
# How far a made-up input lies from a real one, as a share of the distance between two real ones.
# Made-up rows are less like real ones the further they stray, so a row with few copies strays less.
_STRAY, _COPIES_FOR_FULL_STRAY = 0.4, 5


def thinned(
    rows: Rows, count: float, generator: torch.Generator, scratch: Scratch = IN_MEMORY
) -> Rows:
    """At most about `count` rows. Heavy ones stay, and light ones stand in for those that go."""
    if len(rows) <= count:
        return rows
    chance = (count * rows.weights / rows.weights.sum()).clamp(max=1)
    kept = (torch.rand(len(rows), generator=generator) < chance).nonzero()[:, 0]
    return Rows(rows.inputs, rows.targets, rows.weights / chance).copied(kept, scratch)


def balanced(
    mlp: MLP, rows: Rows, most_rows: int, generator: torch.Generator, scratch: Scratch = IN_MEMORY
) -> Rows:
    """Rows of about equal weight, so that a uniform draw from them favours what matters.

    A heavy row is split into copies, and scarce rows are made up to a number that suits the
    block's size, at most `most_rows`. Each copy but the first is moved a little towards other
    rows, and its target moves as the MLP's output does. So there is nothing to learn by heart.
    """
    share = max(1.0, min(most_rows, _ROWS_PER_UNIT * len(mlp.first)) / len(rows))
    copies = (share * rows.weights / rows.weights.mean()).round().clamp(min=1)
    sources = torch.arange(len(rows)).repeat_interleave(copies.long() - 1)
    real = Rows(rows.inputs, rows.targets, share * rows.weights / copies)
    strays = _STRAY * ((copies - 1) / _COPIES_FOR_FULL_STRAY).clamp(max=1)[:, None]

    def parts() -> Iterator[Rows]:
        yield from real.chunks()
        for chunk in sources.split(CHUNK_ROWS) if len(sources) else ():
            near = real.gathered(chunk, scratch).to(mlp.first.device)
            pairs = torch.randint(len(rows), (2 * len(chunk),), generator=generator)
            one, other = scratch.gathered(rows.inputs, pairs).chunk(2)
            move = strays[chunk] * (one - other)
            moved = near.inputs + move.to(near.inputs)
            yield Rows(moved, near.targets + mlp(moved) - mlp(near.inputs), near.weights)

    return Rows.joined(parts(), scratch)
