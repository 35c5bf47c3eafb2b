"""The heart of `convert`: blocks of the planned widths, of shared-out ones, or within limits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.config import ConvertOptions
from ffn_surgery.data.batch import count_tokens, leading
from ffn_surgery.fit.block import ERRORS, Fitted
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report import limits
from ffn_surgery.report.schema import Metrics
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.allocation import allocate, scaled_costs
from ffn_surgery.surgery.budget import Budget, Standing
from ffn_surgery.surgery.distil import Method, distil
from ffn_surgery.surgery.effects import output_effects
from ffn_surgery.surgery.pilot import pilot
from ffn_surgery.surgery.sensitivity import Calibration, sensitivities
from ffn_surgery.surgery.site import BlockFit, Site


class Outcome(NamedTuple):
    """`fields` are what a report says of the blocks."""

    model: PreTrainedModel
    widths: list[int]
    fields: dict[str, Any]


def operate(
    original: PreTrainedModel,
    on: Calibration,
    dtypes: Dtypes,
    options: ConvertOptions,
    measure: Callable[[nn.Module], Metrics],
) -> Outcome:
    """`measure` gives the held-out metrics that the limits are on."""
    if options.limited:
        return _within_limits(original, on, dtypes, options, measure)
    if options.allocate:
        return _shared_out(original, on, dtypes, options.epochs)
    model, fits = distil(original, on, dtypes, Method(options.epochs, RECIPE.narrowest_allocation))
    # The last rows are those that the fits validate on.
    few = leading(on.batches[::-1], RECIPE.effect_share * count_tokens(on.batches))
    effects = output_effects(original, fits, replace(on, batches=few))
    costs = scaled_costs({site: fit.unit_costs for site, fit in fits.items()}, effects)
    return _outcome(model, fits, effects, allocate(costs).gain)


def _shared_out(
    original: PreTrainedModel, on: Calibration, dtypes: Dtypes, epochs: float
) -> Outcome:
    measured = sensitivities(original, on)
    rough = pilot(original, on, measured, dtypes, RECIPE.narrowest_allocation)
    sites = [*map(Site.with_width, on.sites, allocate(rough.costs).widths)]
    known = dict(zip(sites, measured.values(), strict=True))
    model, fits = distil(original, replace(on, sites=sites), dtypes, Method(epochs), known)
    return _outcome(model, fits, rough.effects)


def _within_limits(
    original: PreTrainedModel,
    on: Calibration,
    dtypes: Dtypes,
    options: ConvertOptions,
    measure: Callable[[nn.Module], Metrics],
) -> Outcome:
    limits.require_reachable(ideal := measure(original), options)

    def standing(model: nn.Module) -> Standing:
        metrics = measure(model)
        return Standing(metrics[on.task.loss.name], limits.usage(metrics, ideal, options))

    measured = sensitivities(original, on)
    rough = pilot(original, on, measured, dtypes, RECIPE.narrowest_budget_share, standing)
    method = Method(options.epochs, budget=Budget(rough.costs, Standing(*rough.figures), standing))
    return _outcome(*distil(original, on, dtypes, method, measured), rough.effects)


def _outcome(
    model: PreTrainedModel,
    fits: dict[Site, Fitted],
    effects: dict[Site, float],
    gain: float | None = None,
) -> Outcome:
    blocks, by_path = [], {site.first: effect for site, effect in effects.items()}
    for site, fit in fits.items():
        if fit.refined_error >= fit.solved_error:
            log(f"Refining did not help {site.first}, so its gating adds nothing. Use more tokens.")
        errors = {name: getattr(fit, name) for name in ERRORS}
        blocks.append(BlockFit(path=site.first, effect=by_path[site.first], **errors))
    widths = [fit.block.down_proj.in_features for fit in fits.values()]
    return Outcome(model, widths, {"blocks": tuple(blocks), "allocation_gain": gain})
