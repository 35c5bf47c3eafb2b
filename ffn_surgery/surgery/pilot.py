"""A rough conversion on some of the batches, which shows what each block's units are worth."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.data.batch import count_tokens, leading
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.runtime.progress import log
from ffn_surgery.runtime.step_cache import Entry, StepCache
from ffn_surgery.surgery.allocation import Costs, scaled_costs
from ffn_surgery.surgery.distil import Method, distil
from ffn_surgery.surgery.effects import output_effects
from ffn_surgery.surgery.sensitivity import Calibration, Sensitivity
from ffn_surgery.surgery.site import Site

_EPOCHS = 0.5


class Pilot(NamedTuple):
    """`figures` are what was measured of the rough model."""

    costs: Costs
    effects: dict[Site, float]
    figures: list[float]


def pilot_tokens(sites: Sequence[Site], tokens: int) -> tuple[float, float]:
    """How many of a conversion's tokens the rough one is fitted on, and measured on."""
    widest = max((site.hidden for site in sites), default=0)
    fitted = min(tokens / 2, RECIPE.solve_rows_per_unit * widest)
    return fitted, fitted / 3


def pilot(
    original: PreTrainedModel,
    on: Calibration,
    measured: dict[Site, Sensitivity],
    dtypes: Dtypes,
    narrowest: float,
    measure: Callable[[nn.Module], Sequence[float]] = lambda model: (),
) -> Pilot:
    """Costs go down to this share of the planned width. No batch of it is held-out data."""

    def convert() -> Entry:
        log("Converting roughly first, to find which layers need the width")
        tokens, tested = pilot_tokens(on.sites, count_tokens(on.batches))
        rough = replace(on, batches=leading(on.batches, tokens), cache=StepCache())
        # A block that undoes the others' errors would add its own when it is measured alone.
        method = Method(_EPOCHS, narrowest, corrects=False)
        own_dtypes = replace(dtypes, others={**dtypes.others})
        model, fits = distil(original, rough, own_dtypes, method, measured)
        unseen = replace(on, batches=leading(on.batches[::-1], tested))
        effects = output_effects(original, fits, unseen)
        return {site.first: fit.unit_costs for site, fit in fits.items()} | {
            "effects": torch.tensor([effects[site] for site in on.sites]),
            "figures": torch.tensor(measure(model), dtype=torch.float64),
        }

    entry = on.cache.load_or_compute("the rough conversion", convert)
    effects = dict(zip(on.sites, entry["effects"].tolist(), strict=True))
    costs = scaled_costs({site: entry[site.first] for site in on.sites}, effects)
    return Pilot(costs, effects, entry["figures"].tolist())
