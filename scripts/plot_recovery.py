"""Plot what recovery leaves of the distance against its tokens, from recovered models' reports.

    python scripts/plot_recovery.py OUT.svg RECOVERED...

Each folder is one point, since a run's own curve is taken before its rate has fallen.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from ffn_surgery.report.schema import REPORT_NAME, Report


def points(*folders: str) -> dict[str, list[tuple[int, float]]]:
    """For each model, the tokens and the share of the held-out distance that is left."""
    found = defaultdict(list)
    for folder in folders:
        report = Report.model_validate_json((Path(folder) / REPORT_NAME).read_bytes())
        stage, name = report.last_fit, report.origin.name or report.plan.architecture
        loss = next(iter(stage.curve[0].model_extra or ()))
        found[name.rpartition("/")[2]].append(
            (stage.tokens, stage.after[loss] / stage.before[loss])
        )
    return {name: sorted(each) for name, each in found.items()}


def plot(out: str, *folders: str) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, each in points(*folders).items():
        axes.plot(*zip((0, 1), *each, strict=True), marker="o", label=name, clip_on=False)
    axes.set_xscale("function", functions=(np.sqrt, np.square))
    axes.set(xlabel="tokens of recovery", ylabel="held-out distance left", xlim=0)
    most = axes.get_xlim()[1]
    axes.set_xticks(
        [0, *(n * 10**k for k in range(10) for n in (1, 4) if most / 50 < n * 10**k < most)]
    )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(which="both", alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    plot(*sys.argv[1:])
