"""Make the most of rows that are few, or very unequal in weight."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows
from ffn_surgery.recipe import RECIPE


def thinned(rows: Rows, count: float, generator: torch.Generator) -> Rows:
    """At most about `count` rows. Heavy ones stay, and light ones stand in for those that go."""
    if len(rows) <= count:
        return rows
    chance = (count * rows.weights / rows.weights.sum()).clamp(max=1)
    kept = (torch.rand(len(rows), generator=generator) < chance).nonzero()[:, 0]
    return replace(rows, weights=rows.weights / chance).copied(kept)


def balanced(mlp: MLP, rows: Rows, most_rows: int, generator: torch.Generator) -> Rows:
    """Rows of about equal weight, so that a uniform draw from them favours what matters.

    A heavy row is split into copies, and scarce rows are made up to a number that suits the
    block's size, at most `most_rows`. Each copy but the first is moved a little towards other
    rows, and its target moves as the MLP's output does. So there is nothing to learn by heart.
    """
    share = max(1.0, min(most_rows, RECIPE.balanced_rows_per_unit * len(mlp.first)) / len(rows))
    copies = (share * rows.weights / rows.weights.mean()).round().clamp(min=1)
    sources = torch.arange(len(rows)).repeat_interleave(copies.long() - 1)
    real = replace(rows, weights=share * rows.weights / copies)
    strays = RECIPE.stray * ((copies - 1) / RECIPE.copies_for_full_stray).clamp(max=1)[:, None]

    def parts() -> Iterator[Rows]:
        yield from real.chunks()
        for chunk in sources.split(CHUNK_ROWS) if len(sources) else ():
            near = real.gathered(chunk).to(mlp.first.device)
            pairs = torch.randint(len(rows), (2 * len(chunk),), generator=generator)
            one, other = rows.offload.gathered(rows.inputs, pairs).chunk(2)
            move = strays[chunk] * (one - other)
            moved = near.inputs + move.to(near.inputs)
            yield Rows(moved, near.targets + mlp(moved) - mlp(near.inputs), near.weights)

    return rows.joined(parts())
