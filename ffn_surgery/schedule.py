"""The learning-rate schedule of both refinement and recovery."""

import math

_WARMUP_SHARE = 0.05


def rate_factor(step: float, steps: float) -> float:
    """A linear rise, then a linear fall to zero."""
    warmup = math.ceil(steps * _WARMUP_SHARE)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))
