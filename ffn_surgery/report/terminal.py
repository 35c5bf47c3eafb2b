"""Results on a terminal."""

import math
from collections.abc import Iterator, Sequence

import rich.table
from rich import box
from rich.console import Console

from ffn_surgery.report import doubts, tables
from ffn_surgery.report.schema import Evaluation, Report
from ffn_surgery.report.tables import Table
from ffn_surgery.surgery.site import Inspection

_MOST_PROBES = 5


def show(result: Inspection | Report | Evaluation, closing: Sequence[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    if isinstance(result, Inspection):
        parts = _of_plan(result)
    else:
        parts = _of_evaluation(result) if isinstance(result, Evaluation) else _of_report(result)
    for part in parts:
        console.print(_drawn(part) if isinstance(part, Table) else part)
    # A command must stay one line, to be pasted.
    console.print("", *closing, sep="\n", soft_wrap=True)


def _drawn(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(table.headings):
        drawn.add_column(
            heading, justify="left" if index < table.words else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(_printable, row))
    return drawn


def _printable(cell: str) -> str:
    """A model may write what a terminal would obey."""
    return "".join(c if c.isprintable() else "↵" if c == "\n" else " " for c in cell)


def _of_plan(plan: Inspection) -> Iterator[str | Table]:
    if plan.sites:
        yield tables.sites_table(plan)
    yield from tables.skipped_lines(plan)
    yield f"{plan.architecture}: {len(plan.sites)} MLPs to convert, {tables.parameters_line(plan)}"
    yield f"Task: {plan.task}. Format: {plan.format}."
    if plan.sites:
        cost = plan.estimate
        yield (
            f"Gate: {plan.sites[0].gate}. Converting takes roughly {cost.memory / 1e9:.1f} GB of "
            f"memory, {cost.disk / 1e9:.1f} GB of disk and {math.ceil(cost.seconds / 60):,} min"
            + (", with the weights on disk." if cost.weights_on_disk else ".")
        )
        if widths := plan.quantisable_widths:
            each = (f"by {size}, {' or '.join(map(str, near))}" for size, near in widths.items())
            yield (
                f"Quantisers need a width that divides evenly. The nearest --width is: "
                f"{'; '.join(each)}. Or pad it later, with `export --pad-to`."
            )
        if cost.device_memory:
            yield f"It is fastest with {cost.device_memory / 1e9:.1f} GB free on the device."


def _of_report(report: Report) -> Iterator[str | Table]:
    stage = report.stages[-1]
    if stage.blocks:
        yield tables.blocks_table(stage.blocks)
        yield tables.parameters_line(report.plan)
        yield from (*tables.skipped_lines(report.plan), *tables.allocation_lines(stage), "")
    if stage.weights_changed:
        yield from doubts.of_weights(report)
    if stage.after:
        yield from doubts.of_held_out(stage, report)
        yield from (tables.held_out_line(stage), tables.held_out_table(stage))
        yield from (*tables.rows_lines(stage), *tables.breadth_lines(stage))
        yield from tables.breadth_parts(stage, stage.after, _MOST_PROBES)
        yield from tables.missed_lines(stage)
    if stage.evaluation:
        yield from _of_evaluation(stage.evaluation)


def _of_evaluation(result: Evaluation) -> Iterator[str | Table]:
    yield from doubts.of_evaluation(result)
    yield from (tables.evaluation_line(result), tables.evaluation_table(result))
    yield from tables.evaluation_notes(result)
    yield from tables.breadth_parts(result, result.metrics, _MOST_PROBES)
    yield from tables.missed_lines(result)
