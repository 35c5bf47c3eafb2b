"""The learning-rate schedule of both refinement and recovery."""

import math

from ffn_surgery.recipe import RECIPE


def rate_factor(step: float, steps: float) -> float:
    """A linear rise, then a linear fall to zero."""
    warmup = math.ceil(steps * RECIPE.warmup_share)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))
