"""The width rule: how many units a SwiGLU block gets, so that its parameters match an MLP's."""

from collections.abc import Callable

TOLERANCE = 0.005
MULTIPLES = (256, 128, 64, 32, 16, 8, 4, 2)


def parameter_count(features: int, width: int, bias: bool, down_bias: bool, gated: bool) -> int:
    """The parameters of a plain MLP, or of a SwiGLU block if `gated`."""
    projections = 2 if gated else 1
    return width * (projections * (features + bias) + features) + features * down_bias


def exact_width(features: int, hidden: int, bias: bool) -> float:
    """The fractional width at which the counts are equal: about 2/3 of `hidden`."""
    return hidden * (2 * features + bias) / (3 * features + 2 * bias)


def matched_width(features: int, hidden: int, bias: bool, down_bias: bool) -> int:
    """Round to the largest multiple that keeps the count within the tolerance."""
    original = parameter_count(features, hidden, bias, down_bias, gated=False)
    return _roundest(
        exact_width(features, hidden, bias),
        lambda width: parameter_count(features, width, bias, down_bias, gated=True) / original,
    )


def chosen_width(exact: float) -> int:
    """For a width that the user gave as a share."""
    return _roundest(exact, lambda width: width / exact)


def _roundest(exact: float, ratio: Callable[[int], float]) -> int:
    rounded = (round(exact / multiple) * multiple for multiple in MULTIPLES)
    return next((w for w in rounded if abs(ratio(w) - 1) <= TOLERANCE), max(1, round(exact)))


def rounded_up(width: int, multiple: int) -> int:
    return -(-width // multiple) * multiple


def roundest_from(least: int) -> int:
    """For a width that may be padded, but not cut."""
    widths = (rounded_up(least, multiple) for multiple in MULTIPLES)
    return next((width for width in widths if width <= least * (1 + TOLERANCE)), least)
