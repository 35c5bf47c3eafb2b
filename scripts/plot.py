"""Plot the results.json of benchmark.py: `python scripts/plot.py RESULTS seconds|width OUT.svg`."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter


def plot(results_path: str, against: str, out: str) -> None:
    results = [each for each in json.loads(Path(results_path).read_bytes()) if "loss" in each]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    if against == "width":
        shares = {"ffn_surgery": 2 / 3} | {
            each["run"]: float(each["run"][6:]) for each in results if each["run"][:6] == "width="
        }
        points = sorted((shares[r["run"]], r["loss"]) for r in results if r["run"] in shares)
        axes.plot(*zip(*points, strict=True), marker="o")
        axes.set_xlabel("width, as a share of the original's")
    else:
        for each in results:
            if not each["run"].startswith(("width=", "gate=", "no ")):
                point = each["seconds"], each["loss"]
                ours = each["run"] == "ffn_surgery" or "=" in each["run"]
                axes.scatter(*point, color="C0" if ours else "C1")
                axes.annotate(each["run"], point, (5, 3), textcoords="offset points", fontsize=8)
        axes.margins(0.15)
        axes.set_xlabel("seconds")
    axes.set(yscale="log", ylabel=results[0]["loss_name"].replace("_", " "))
    axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.grid(which="both", alpha=0.3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    plot(*sys.argv[1:])
