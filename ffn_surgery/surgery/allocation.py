"""Share parameters between blocks, so that the output suffers least.

A fit says how a block's error grows as it narrows, and its effect gives that curve a scale.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ffn_surgery.recipe import RECIPE
from ffn_surgery.surgery.site import Site

# A block is narrowed in about this many steps, each a power of two, which kernels like.
_STEPS = 64

# For each block, what each unit that it drops adds to the distance from the original, rising.
type Costs = Mapping[Site, Tensor]


class Allocation(NamedTuple):
    """`gain` is the share of the distance from the original that these widths should save."""

    widths: list[int]
    gain: float


def scaled_costs(unit_costs: Mapping[Site, Tensor], effects: Mapping[Site, float]) -> Costs:
    """Rising, so that the greedy choice is the best one, and summing to the effect as planned."""
    scaled = {}
    for site, each in unit_costs.items():
        costs = each.double().clamp(min=1e-30).sort().values
        dropped = costs[: site.hidden - site.width].sum()
        scaled[site] = costs * effects[site] / dropped if dropped else costs[:0]
    return scaled


def predicted(costs: Costs, widths: Sequence[int]) -> float:
    """The distance from the original, if the blocks' errors add up."""
    rows = zip(costs.items(), widths, strict=True)
    return sum(float(each[: site.hidden - width].sum()) for (site, each), width in rows)


def _unit_size(site: Site) -> int:
    return site.with_width(2).parameters_after - site.with_width(1).parameters_after


def _cheapest_first(costs: Costs) -> Iterator[tuple[int, Tensor]]:
    """From full width: a block's index, and the costs of the next few units that it drops."""

    def steps(index: int, site: Site) -> Iterator[tuple[float, int, Tensor]]:
        grain, size = 1 << max(0, (site.hidden // _STEPS).bit_length() - 1), _unit_size(site)
        for units in costs[site].split(grain) if len(costs[site]) else ():
            yield float(units.mean()) / size, index, units

    merged = heapq.merge(*(steps(*each) for each in enumerate(costs)), key=lambda step: step[:2])
    return ((index, units) for _, index, units in merged)


def allocate(costs: Costs) -> Allocation:
    """The widths that have the planned total of parameters, and the least distance."""
    sites, widths = [*costs], [site.hidden for site in costs]
    surplus = sum((site.hidden - site.width) * _unit_size(site) for site in sites)
    for index, units in _cheapest_first(costs):
        if surplus <= 0:
            break
        size = _unit_size(sites[index])
        count = min(len(units), max(1, round(surplus / size)))
        widths[index], surplus = widths[index] - count, surplus - count * size

    planned = [site.width for site in sites]
    if not predicted(costs, widths) < predicted(costs, planned):
        return Allocation(planned, 0.0)
    return Allocation(widths, 1 - predicted(costs, widths) / predicted(costs, planned))


def narrowest_within(costs: Costs, allowance: float) -> list[int]:
    """The widths with the fewest parameters that add no more than this to the distance.

    No block falls far below the share of its units that would serve for all.
    """

    def widths_at(share: float) -> list[int]:
        return [round(share * site.hidden) for site in costs]

    shares = (step / _STEPS for step in range(1, _STEPS + 1))
    even = next((each for each in shares if predicted(costs, widths_at(each)) <= allowance), 1)
    floors = zip(costs.items(), widths_at(RECIPE.narrowest_allocation * even), strict=True)
    allowed = {site: each[: site.hidden - floor] for (site, each), floor in floors}
    widths = [site.hidden for site in costs]
    for index, units in _cheapest_first(allowed):
        if not (allowance := allowance - float(units.sum())) >= 0:
            break
        widths[index] -= len(units)
    return widths
