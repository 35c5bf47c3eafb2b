"""Make the most of rows that are few, or very unequal in weight."""

import torch

from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows

_ROWS_PER_UNIT = 12
# How far a made-up input lies from a real one, as a share of the distance between two real ones.
_STRAY = 0.4


def thinned(rows: Rows, count: float, generator: torch.Generator) -> Rows:
    """At most about `count` rows. Heavy ones stay, and light ones stand in for those that go."""
    if len(rows) <= count:
        return rows
    chance = (count * rows.weights / rows.weights.sum()).clamp(max=1)
    kept = torch.rand(len(rows), generator=generator).to(chance) < chance
    return Rows(rows.inputs[kept], rows.targets[kept], rows.weights[kept] / chance[kept])


def balanced(mlp: MLP, rows: Rows, most_rows: int, generator: torch.Generator) -> Rows:
    """Rows of about equal weight, so that a uniform draw from them favours what matters.

    A heavy row is split into copies, and scarce rows are made up to a number that suits the
    block's size, at most `most_rows`. Each copy but the first is moved a little towards other
    rows, and its target moves as the MLP's output does. So there is nothing to learn by heart.
    """
    share = max(1.0, min(most_rows, _ROWS_PER_UNIT * len(mlp.first)) / len(rows))
    copies = (share * rows.weights / rows.weights.mean()).round().clamp(min=1)
    sources = torch.arange(len(rows), device=copies.device).repeat_interleave(copies.long() - 1)
    real = Rows(rows.inputs, rows.targets, share * rows.weights / copies)
    made = [real]
    for chunk in sources.split(CHUNK_ROWS) if len(sources) else ():
        near = real[chunk]
        one, other = torch.randint(len(rows), (2, len(chunk)), generator=generator)
        moved = near.inputs + _STRAY * (rows.inputs[one] - rows.inputs[other])
        made.append(Rows(moved, near.targets + mlp(moved) - mlp(near.inputs), near.weights))
    return Rows(
        *(
            torch.cat([getattr(each, name) for each in made])
            for name in ("inputs", "targets", "weights")
        )
    )
