"""The learning-rate schedule of both refinement and recovery."""

import math

_WARMUP_SHARE = 0.05


def rate_factor(step: int, steps: int) -> float:
    """A linear rise, then a linear fall to zero."""
    warmup = math.ceil(steps * _WARMUP_SHARE)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))


def evenly_spaced(count: int, steps: int) -> set[int]:
    """At most `count` of the steps 0 to steps - 1, always with the last."""
    return {math.ceil(steps * (index + 1) / count) - 1 for index in range(count)}
