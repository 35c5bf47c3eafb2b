"""Results as terminal tables."""

import re
from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table

from ffn_surgery.report.schema import Evaluation, Metrics, Report
from ffn_surgery.surgery.site import Plan


def show(result: Plan | Report | Evaluation) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    if isinstance(result, Plan):
        _show_plan(console, result)
    elif isinstance(result, Evaluation):
        console.print(f"On {result.tokens:,} tokens ({result.data}):")
        console.print(_metrics_table({"converted": result.metrics}, by_position=True))
    else:
        _show_report(console, result)


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _show_plan(console: Console, plan: Plan) -> None:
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
        table = _table("MLP", "error when solved", "when refined")
        for block in stage.blocks:
            table.add_row(block.path, f"{block.solved_error:.4f}", f"{block.refined_error:.4f}")
        console.print(table)
        _show_skipped(console, report.plan)
        console.print()
    if stage.after:
        console.print(f"On {stage.held_out_tokens:,} held-out tokens ({stage.data}):")
        columns = {"before recovery": stage.before} if stage.command == "recover" else {}
        console.print(_metrics_table(columns | {f"after {stage.command}": stage.after}))


def _metrics_table(columns: dict[str, Metrics], by_position: bool = False) -> Table:
    table = _table("", "original", *columns)
    models = list(columns.values())
    table.add_row("KL from the original", "0", *(f"{m['kl']:.4f}" for m in models))
    for name in models[0]:
        if by_position and name.startswith("kl at "):
            label = name.replace("kl at", "  positions")
            table.add_row(label, "0", *(f"{m[name]:.4f}" for m in models))
    original = models[0]["original_perplexity"]
    table.add_row("perplexity", f"{original:.2f}", *(f"{m['perplexity']:.2f}" for m in models))
    table.add_row("same top token", "100%", *(f"{m['agreement']:.1%}" for m in models))
    return table
