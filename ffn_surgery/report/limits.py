"""The limits of --max and --min, on any metric."""

import math
import re
from collections.abc import Iterator

from ffn_surgery.config import LimitOptions
from ffn_surgery.errors import SurgeryError, unknown
from ffn_surgery.evaluation.assess import ON, SOURCE, WORST
from ffn_surgery.report.metrics import METRICS, NEED_LABELS
from ffn_surgery.report.schema import Metrics

# A model beside itself differs by rounding errors.
_ROUNDING = 1e-6
_MOST_USAGE = 1e6


def _bare(name: str) -> str:
    return re.sub(rf"^original_|^{WORST}|(_change)?(( at |{ON}).*)?$", "", name)


def require_known(options: LimitOptions) -> None:
    """A slip in a name is caught before the long work."""
    for name in options.limited:
        if _bare(name) not in METRICS:
            raise unknown("metric", name, METRICS, f"They are: {', '.join(METRICS)}.")


def need_labels(options: LimitOptions) -> bool:
    return any(_bare(name) in NEED_LABELS for name in options.limited)


def need_probes(options: LimitOptions) -> bool:
    names = options.limited
    return any(n.startswith(WORST) or (ON in n and ON + SOURCE not in n) for n in names)


def _each(options: LimitOptions) -> Iterator[tuple[str, float, int]]:
    """Name, limit, and the sign of a change for the worse."""
    for limits, sign in ((options.max, 1), (options.min, -1)):
        yield from ((name, limit, sign) for name, limit in limits.items())


def missed(metrics: Metrics, options: LimitOptions) -> tuple[str, ...]:
    """A metric that was not measured, or is NaN, meets no limit."""
    faults = []
    for name, limit, sign in _each(options):
        if name not in metrics:
            faults.append(f"{name} was not measured: this model or this data does not give it")
        elif not sign * metrics[name] <= sign * limit:
            side = "above" if sign > 0 else "below"
            faults.append(f"{name} is {metrics[name]:.6g}, {side} the limit of {limit:g}")
    return tuple(faults)


def require_measured(metrics: Metrics, options: LimitOptions) -> None:
    if name := next((name for name in options.limited if name not in metrics), None):
        usable = ", ".join(each for each in metrics if each.removesuffix("_change") in METRICS)
        raise SurgeryError(
            f"The held-out rows do not give `{name}`.",
            f"Give data with labels if it needs them, or limit one of these: {usable}.",
        )


def require_reachable(ideal: Metrics, options: LimitOptions) -> None:
    """`ideal` are the metrics of the original, beside itself."""
    require_measured(ideal, options)
    if faults := missed(ideal, options):
        raise SurgeryError(
            f"The original itself misses a limit on the held-out rows: {faults[0]}.",
            "Loosen it, and check that --max and --min are the right way round.",
        )


def usage(metrics: Metrics, ideal: Metrics, options: LimitOptions) -> float:
    """How much of the way from the `ideal` to the tightest limit these have gone."""
    shares = [
        sign * (metrics.get(name, math.nan) - ideal[name]) / (abs(limit - ideal[name]) + _ROUNDING)
        for name, limit, sign in _each(options)
    ]
    return _MOST_USAGE if any(map(math.isnan, shares)) else min(_MOST_USAGE, max(0, *shares))
