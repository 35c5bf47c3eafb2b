"""--max and --min: limits on the metrics of an evaluation."""

import re

from ffn_surgery.config import EvaluateOptions
from ffn_surgery.errors import unknown
from ffn_surgery.report.metrics import METRICS
from ffn_surgery.report.schema import Metrics


def require_known(options: EvaluateOptions) -> None:
    """A slip in a name is caught before the long work."""
    for name in (*options.max, *options.min):
        if re.sub(r"^original_|_change$| at .*", "", name) not in METRICS:
            raise unknown("metric", name, METRICS, f"They are: {', '.join(METRICS)}.")


def missed(metrics: Metrics, options: EvaluateOptions) -> tuple[str, ...]:
    """A metric that was not measured, or is NaN, meets no limit."""
    faults = []
    for limits, sign, side in ((options.max, 1, "above"), (options.min, -1, "below")):
        for name, limit in limits.items():
            if name not in metrics:
                faults.append(f"{name} was not measured: this model or this data does not give it")
            elif not sign * metrics[name] <= sign * limit:
                faults.append(f"{name} is {metrics[name]:.6g}, {side} the limit of {limit:g}")
    return tuple(faults)
