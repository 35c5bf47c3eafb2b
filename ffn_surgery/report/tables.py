"""Results as terminal tables."""

import math
import re
from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table

from ffn_surgery.report.metrics import METRICS
from ffn_surgery.report.schema import Evaluation, Metrics, Report, Stage
from ffn_surgery.surgery.site import Inspection, Plan


def show(result: Inspection | Report | Evaluation) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    if isinstance(result, Inspection):
        _show_plan(console, result)
    elif isinstance(result, Evaluation):
        _show_evaluation(console, result)
    else:
        _show_report(console, result)


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _show_plan(console: Console, plan: Inspection) -> None:
    if plan.sites:
        table = _table("MLP", "activation", "width", "exact", "parameters")
        for site in plan.sites:
            table.add_row(
                site.first,
                site.activation_name,
                f"{site.hidden} -> {site.width}",
                f"{site.exact_width:.2f}",
                f"{site.parameters_before:,} -> {site.parameters_after:,}",
            )
        console.print(table)
    _show_skipped(console, plan)
    change = plan.parameters_after / plan.parameters_before - 1
    console.print(
        f"{plan.architecture}: {len(plan.sites)} MLPs to convert, "
        f"{plan.parameters_before:,} -> {plan.parameters_after:,} parameters ({change:+.3%})"
    )
    console.print(f"Task: {plan.task}. Format: {plan.format}.")
    if plan.sites:
        cost = plan.estimate
        console.print(
            f"Gate: {plan.sites[0].gate}. Converting takes roughly {cost.memory / 1e9:.1f} GB of "
            f"memory, {cost.disk / 1e9:.1f} GB of disk and {math.ceil(cost.seconds / 60):,} min"
            + (", with the weights on disk." if cost.weights_on_disk else ".")
        )


def _show_skipped(console: Console, plan: Plan) -> None:
    alike = defaultdict(list)
    for item in plan.skipped:
        alike[re.sub(r"\b\d+\b", "*", item.path), item.reason].append(item.path)
    for (pattern, reason), paths in alike.items():
        name = paths[0] if len(paths) == 1 else f"{pattern} ({len(paths)})"
        console.print(f"Skipped {name}: {reason}")


def _show_report(console: Console, report: Report) -> None:
    stage = report.stages[-1]
    if stage.blocks:
        table = _table("MLP", "error when solved", "when refined", "with up frozen")
        for block in stage.blocks:
            errors = block.solved_error, block.refined_error, block.ungated_error
            table.add_row(block.path, *(f"{error:.4f}" for error in errors))
        console.print(table)
        _show_skipped(console, report.plan)
        console.print()
    if stage.after:
        console.print(f"On {stage.held_out_tokens:,} held-out tokens ({stage.data}):")
        columns = {"before recovery": stage.before} if stage.command == "recover" else {}
        columns[f"after {stage.command}"] = stage.after
        table = _table("", "original", *columns)
        for name, (label, style) in METRICS.items():
            if name in stage.after:
                original = _cell(stage.after, f"original_{name}", style)
                table.add_row(label, original, *(_cell(m, name, style) for m in columns.values()))
        console.print(table)
        _show_rows(console, stage)


def _show_evaluation(console: Console, result: Evaluation) -> None:
    labelled = f", {result.labelled:,} with labels" if result.labelled else ""
    console.print(
        f"{result.task.capitalize()}, on {result.tokens:,} tokens in "
        f"{result.examples:,} examples{labelled} ({result.data}):"
    )
    paired = "original_parameters" in result.metrics
    table = _table("", "original", "converted", "change") if paired else _table("", "model")
    for name, (label, style) in METRICS.items():
        for key in (key for key in result.metrics if key.partition(" at ")[0] == name):
            keys = (f"original_{key}", key, f"{key}_change") if paired else (key,)
            cells = (
                _cell(result.metrics, each, style, result.intervals.get(each)) for each in keys
            )
            table.add_row(
                label if key == name else f"  positions {key.partition(' at ')[2]}", *cells
            )
    console.print(table)
    console.print("Brackets hold 95% confidence intervals.")
    _show_rows(console, result)
    for fault in result.missed:
        console.print(f"Missed: {fault}")


def _cell(
    metrics: Metrics, name: str, style: str, interval: tuple[float, float] | None = None
) -> str:
    if name not in metrics:
        return ""
    brackets = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{metrics[name]:{style}}{brackets}"


def _show_rows(console: Console, result: Stage | Evaluation) -> None:
    for reason, count in result.skipped_rows.items():
        console.print(f"Rows skipped because {reason}: {count:,}")
    if result.truncated_rows:
        console.print(f"Rows truncated: {result.truncated_rows:,}")
