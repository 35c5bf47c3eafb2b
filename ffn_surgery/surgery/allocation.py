"""Share a plan's parameters between its blocks, so that the output suffers least."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.data.batch import count_tokens, leading
from ffn_surgery.fit.block import Fitted
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.runtime.progress import log
from ffn_surgery.runtime.step_cache import Entry, StepCache
from ffn_surgery.surgery.distil import distil
from ffn_surgery.surgery.effects import output_effects
from ffn_surgery.surgery.sensitivity import Calibration
from ffn_surgery.surgery.site import Site

# A block is narrowed in about this many steps, each a power of two, which kernels like.
_STEPS = 64


class Allocation(NamedTuple):
    """`gain` is the share of the distance from the original that these widths should save."""

    widths: list[int]
    gain: float


def allocate(fits: Mapping[Site, Fitted], effects: Mapping[Site, float]) -> Allocation:
    """From full width, drop whichever units cost least for each parameter, until the total is met.

    A fit says how a block's error grows as it narrows, and its effect gives that curve a scale.
    """
    sites, widths = [*fits], [site.hidden for site in fits]
    costs = [_scaled(fits[site].unit_costs, site, effects[site]) for site in sites]
    sizes = [s.with_width(2).parameters_after - s.with_width(1).parameters_after for s in sites]

    def next_step(index: int) -> list[tuple[float, int, int]]:
        site = sites[index]
        grain = 1 << max(0, (site.hidden // _STEPS).bit_length() - 1)
        units = costs[index][site.hidden - widths[index] :][:grain]
        return [(float(units.mean()) / sizes[index], index, len(units))] if len(units) else []

    surplus = sum((s.hidden - s.width) * size for s, size in zip(sites, sizes, strict=True))
    steps = sorted(step for index in range(len(sites)) for step in next_step(index))
    while steps and surplus > 0:
        _, index, units = heapq.heappop(steps)
        units = min(units, max(1, round(surplus / sizes[index])))
        widths[index], surplus = widths[index] - units, surplus - units * sizes[index]
        for step in next_step(index):
            heapq.heappush(steps, step)

    def distance(chosen: list[int]) -> float:
        rows = zip(costs, sites, chosen, strict=True)
        return sum(float(each[: site.hidden - width].sum()) for each, site, width in rows)

    planned = [site.width for site in sites]
    if not distance(widths) < distance(planned):
        return Allocation(planned, 0.0)
    return Allocation(widths, 1 - distance(widths) / distance(planned))


def _scaled(unit_costs: Tensor, site: Site, effect: float) -> Tensor:
    """Rising, so that the greedy choice is the best one, and summing to `effect` as planned."""
    costs = unit_costs.double().clamp(min=1e-30).sort().values
    dropped = costs[: site.hidden - site.width].sum()
    return costs * effect / dropped if dropped else costs[:0]


def pilot_tokens(sites: Sequence[Site], tokens: int) -> tuple[float, float]:
    """How many of a conversion's tokens the rough one is fitted on, and measured on."""
    widest = max((site.hidden for site in sites), default=0)
    fitted = min(tokens / 2, RECIPE.solve_rows_per_unit * widest)
    return fitted, fitted / 3


def allocated_widths(original: PreTrainedModel, on: Calibration, dtypes: Dtypes) -> list[int]:
    """By a rough conversion on some of the batches, measured on others. None is held-out data."""

    def pilot() -> Entry:
        log("Converting roughly first, to find which layers need the width")
        tokens, measured = pilot_tokens(on.sites, count_tokens(on.batches))
        rough = replace(on, batches=leading(on.batches, tokens), cache=StepCache())
        _, fits = distil(original, rough, replace(dtypes, others={**dtypes.others}), 0.5)
        unseen = replace(on, batches=leading(on.batches[::-1], measured))
        return {"widths": torch.tensor(allocate(fits, output_effects(original, fits, unseen))[0])}

    widths: list[int] = on.cache.load_or_compute("allocating", pilot)["widths"].tolist()
    return widths
