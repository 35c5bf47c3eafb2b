"""The geometry of a line chart: where its points and ticks lie, as shares of the plot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ffn_surgery.report.tables import Table

_MOST_TICKS = 6


class Axis(NamedTuple):
    """Its ticks are round numbers, the first and last of which enclose the values."""

    ticks: list[float]
    decimals: int

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        low, high = min(values), max(values)
        span = high - low or abs(high) or 1
        power = 10 ** math.floor(math.log10(span / _MOST_TICKS))
        step = next(n * power for n in (1, 2, 5, 10, 20) if span / (n * power) <= _MOST_TICKS - 1)
        first = math.floor(low / step)
        last = max(first + 1, math.ceil(high / step))
        return cls(
            [n * step for n in range(first, last + 1)], max(0, -math.floor(math.log10(step)))
        )

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def label(self, value: float) -> str:
        return f"{value:,.{self.decimals}f}"


class Chart(NamedTuple):
    """`points` are (tokens, loss). Where nothing can be drawn, its `table` stands for it."""

    label: str
    points: Sequence[tuple[float, float]]
    table: Table

    @property
    def axes(self) -> tuple[Axis, Axis]:
        tokens, losses = zip(*self.points, strict=True)
        return Axis.around(tokens), Axis.around(losses)
