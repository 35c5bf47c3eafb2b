"""Choose each block's width as it is fitted, so that one conversion ends just within a limit.

After each block the model so far is measured, and what is left of the limit is shared out anew.
A block that costs too much is fitted again, wider, on the rows that are still at hand.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.allocation import Costs, narrowest_within, predicted
from ffn_surgery.surgery.site import Site

# How far one measurement may rescale a block's costs.
_MOST_SURPRISE = 4.0


class Standing(NamedTuple):
    """A model's distance from the original, and the share of the tightest limit that it uses."""

    distance: float
    usage: float


class Budget:
    """The search steers by the distance, since a metric such as accuracy moves in jumps. The
    `rough` conversion gives the first rate between the two.
    """

    def __init__(
        self, costs: Costs, rough: Standing, measure: Callable[[nn.Module], Standing]
    ) -> None:
        self._left, self._rough, self._measure = dict(costs), rough, measure
        self._now, self._predicted = Standing(0.0, 0.0), 0.0

    def fit[Fit](
        self, site: Site, fitted: Callable[[int], Fit], model_with: Callable[[Fit], nn.Module]
    ) -> tuple[Fit, Standing]:
        """The narrowest of a few fits that keeps within the limit, or else a whole one."""
        tried: dict[int, tuple[Fit, Standing]] = {}

        def attempt(width: int) -> Standing:
            fit = fitted(width)
            tried[width] = fit, (standing := self._measure(model_with(fit)))
            log(f"With {width} units in {site.first}, {standing.usage:.0%} of the limit is used")
            return standing

        surprise, is_last = 1.0, len(self._left) == 1
        while len(tried) < RECIPE.most_block_trials:
            width, planned = self._plan(site, surprise)
            if width in tried:
                break
            standing = attempt(width)
            spent, is_within = standing.distance - self._now.distance, _is_within(standing)
            is_as_planned = spent <= 2 * planned + RECIPE.budget_prior / 2 * self._allowance()
            if is_within and is_as_planned and not is_last:
                return tried[width]
            least = 1 / _MOST_SURPRISE if is_within else 1.5
            surprise *= min(_MOST_SURPRISE, max(least, spent / planned if planned else 1))
        within = [width for width, (_, standing) in tried.items() if _is_within(standing)]
        if not within and site.hidden not in tried:
            attempt(site.hidden)
        return tried[min(within) if within and is_last else max(within, default=site.hidden)]

    def accept(self, site: Site, width: int, standing: Standing) -> None:
        self._predicted += predicted({site: self._left.pop(site)}, [width])
        self._now = standing

    def _allowance(self) -> float:
        """The distance at which the limit should be used as far as is aimed at."""
        rough, now = self._rough, self._now
        share = min(1.0, RECIPE.budget_prior / rough.usage) if rough.usage > 0 else 1.0
        usage = share * rough.usage + now.usage
        distance = share * rough.distance + now.distance
        return RECIPE.budget_aim * distance / usage if usage > 0 else math.inf

    def _plan(self, site: Site, surprise: float) -> tuple[int, float]:
        """This block's width, and what it should add to the distance."""
        allowance, now = self._allowance(), self._now
        prior = RECIPE.budget_prior * min(allowance, self._rough.distance) + 1e-30
        scale = (prior + now.distance) / (prior + self._predicted)
        costs = {each: scale * own for each, own in self._left.items()}
        costs[site] = surprise * costs[site]
        if surprise > 1 and math.isinf(allowance):
            # The rough model lost nothing by the metric, but this one has.
            allowance = now.distance + predicted(self._left, [1] * len(costs)) * scale / surprise
        width = narrowest_within(costs, allowance - now.distance)[[*costs].index(site)]
        return width, predicted({site: costs[site]}, [width])


def _is_within(standing: Standing) -> bool:
    return standing.usage <= RECIPE.budget_aim
