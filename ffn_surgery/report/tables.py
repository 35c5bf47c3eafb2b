"""The tables of a result, as text in cells. The terminal, the card and the page all show these."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ffn_surgery.data.left_out import skipped
from ffn_surgery.evaluation.assess import ON, SOURCE
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report.metrics import METRICS
from ffn_surgery.report.schema import Evaluation, Metrics, Provenance, Stage
from ffn_surgery.report.verdict import distance_name
from ffn_surgery.surgery.site import BlockFit, Plan


class Verbatim(str):
    """A name, or somebody's own text."""


class Bar(str):
    """A number that a page also draws, as this `share` of its column's largest."""

    share: float


class Table(NamedTuple):
    """Columns after the first `words` hold numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1


def sites_table(plan: Plan) -> Table:
    rows = [
        (
            Verbatim(site.first),
            site.activation_name,
            f"{site.hidden} -> {site.width}",
            f"{site.exact_width:.2f}",
            f"{site.parameters_before:,} -> {site.parameters_after:,}",
        )
        for site in plan.sites
    ]
    return Table(("MLP", "activation", "width", "exact", "parameters"), rows, 2)


def parameters_line(plan: Plan) -> str:
    change = plan.parameters_after / plan.parameters_before - 1
    return f"{plan.parameters_before:,} -> {plan.parameters_after:,} parameters ({change:+.3%})"


def skipped_lines(plan: Plan) -> list[str]:
    alike = defaultdict(list)
    for item in plan.skipped:
        alike[re.sub(r"\b\d+\b", "*", item.path), item.reason].append(item.path)
    return [
        f"Skipped {paths[0] if len(paths) == 1 else f'{pattern} ({len(paths)})'}: {reason}"
        for (pattern, reason), paths in alike.items()
    ]


def blocks_table(blocks: Sequence[BlockFit]) -> Table:
    errors = ((block.ungated_error, block.refined_error) for block in blocks)
    rises = [ungated and refined and ungated / refined - 1 for ungated, refined in errors]
    columns: list[Sequence[str]] = [
        [Verbatim(block.path) for block in blocks],
        [f"{block.solved_error:.4f}" for block in blocks],
        _bars([block.refined_error for block in blocks], ".4f"),
        _bars(rises, "+z.0%"),
    ]
    headings = ["MLP", "error when solved", "when refined", "rise without gating"]
    if any(effects := [block.effect for block in blocks]):
        total = sum(filter(None, effects))
        columns.append(_bars([effect and effect / total for effect in effects], ".0%"))
        ranked = sorted(range(len(blocks)), key=lambda index: -(effects[index] or 0))
        columns.append([str(ranked.index(index) + 1) for index in range(len(blocks))])
        headings += ["share of the effect", "rank by cost"]
    return Table(headings, list(zip(*columns, strict=True)))


def allocation_lines(stage: Stage) -> list[str]:
    if (gain := stage.allocation_gain or 0) < RECIPE.allocation_worth_telling:
        return []
    return [
        f"Some layers cost far more than others: `convert --allocate` may take up to {gain:.0%} "
        "off the distance from the original, with the same parameters, in the custom format."
    ]


def _bars(values: Sequence[float | None], style: str) -> list[Bar]:
    largest = max([1e-12, *filter(None, values)])
    bars = [Bar("" if value is None else f"{value:{style}}") for value in values]
    for bar, value in zip(bars, values, strict=True):
        bar.share = max(0, value or 0) / largest
    return bars


def held_out_line(stage: Stage) -> str:
    return f"On {stage.held_out_tokens:,} held-out tokens ({stage.data}):"


def breadth_lines(stage: Stage) -> list[str]:
    line = f"{stage.breadth:.1%} of the tokens that it was fitted on probed what the data lacks."
    return [line] if stage.breadth else []


def breadth_parts(step: Provenance, metrics: Metrics, most: int | None = None) -> list[str | Table]:
    """Each of several sources, the `most` worst probes, and where the models differ most."""
    parts: list[str | Table] = []
    if step.sources:
        parts += ["On each source:", _sources_table(step, metrics)]
    name = distance_name(metrics) or ""
    label, style = METRICS.get(name, ("", ""))
    places = {k.partition(ON)[2]: v for k, v in metrics.items() if k.startswith(name + ON)}
    probes = sorted((k for k in places if not k.startswith(SOURCE)), key=lambda k: -places[k])
    if probes:
        rows = [(probe, f"{places[probe]:{style}}") for probe in probes[:most]]
        parts += ["On inputs unlike the data, worst first:", Table(("probe", label), rows)]
    if step.differences:
        examples = [
            (
                str(number),
                each.probe,
                *map(Verbatim, (each.input, each.original, each.converted)),
                f"{each.distance:{style}}",
            )
            for number, each in enumerate(step.differences, 1)
        ]
        headings = "", "probe", "input", "original", "this model", label
        parts += ["Where the two models differ most:", Table(headings, examples, 5)]
    return parts


def _sources_table(step: Provenance, metrics: Metrics) -> Table:
    ends = [f"{ON}{SOURCE} {number}" for number in range(1, len(step.sources) + 1)]
    rows = [
        ("data", *(each.data for each in step.sources)),
        ("share", *(f"{each.share:.1%}" for each in step.sources)),
        ("tokens measured", *(f"{each.measured_tokens:,}" for each in step.sources)),
    ]
    for name, (label, style) in METRICS.items():
        for key, text in ((name, label), (f"{name}_change", f"change in {label}")):
            if any(cells := [_cell(metrics, key + end, style) for end in ends]):
                rows.append((text, *cells))
    return Table(("", *(end.removeprefix(ON) for end in ends)), rows)


def held_out_table(stage: Stage) -> Table:
    columns = {"converted": stage.after}
    if stage.command == "recover":
        columns = {"before recovery": stage.before, "after recovery": stage.after}
    if own := {
        k.removeprefix("original_"): v for k, v in stage.after.items() if k.startswith("original_")
    }:
        columns = {"original": own} | columns
    rows = [
        (label, *(_cell(metrics, name, style) for metrics in columns.values()))
        for name, (label, style) in METRICS.items()
        if name in stage.after
    ]
    return Table(("", *columns), rows)


def evaluation_line(result: Evaluation) -> str:
    labelled = f", {result.labelled:,} with labels" if result.labelled else ""
    return (
        f"{result.task[:1].upper()}{result.task[1:]}, on {result.tokens:,} tokens in "
        f"{result.examples:,} examples{labelled} ({result.data}):"
    )


def evaluation_table(result: Evaluation) -> Table:
    paired, rows = "original_parameters" in result.metrics, []
    for name, (label, style) in METRICS.items():
        for key in (key for key in result.metrics if key.partition(" at ")[0] == name):
            keys = (f"original_{key}", key, f"{key}_change") if paired else (key,)
            cells = (_cell(result.metrics, k, style, result.intervals.get(k)) for k in keys)
            rows.append(
                (label if key == name else f"  positions {key.partition(' at ')[2]}", *cells)
            )
    return Table(("", "original", "converted", "change") if paired else ("", "model"), rows)


def evaluation_notes(result: Evaluation) -> list[str]:
    return ["Brackets hold 95% confidence intervals.", *rows_lines(result)]


def missed_lines(step: Provenance) -> list[str]:
    return [f"Missed: {fault}" for fault in step.missed]


def _cell(
    metrics: Metrics, name: str, style: str, interval: tuple[float, float] | None = None
) -> str:
    if name not in metrics:
        return ""
    brackets = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{metrics[name]:{style}}{brackets}"


def rows_lines(result: Provenance) -> list[str]:
    lines = [*skipped("Files", result.skipped_files), *skipped("Rows", result.skipped_rows)]
    return lines + [f"Rows truncated: {result.truncated_rows:,}"] * bool(result.truncated_rows)
