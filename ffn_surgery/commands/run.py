"""`run`: convert, recover, evaluate and export in turn, skipping what is finished."""

from ffn_surgery.commands import convert, evaluate, export, recover
from ffn_surgery.commands.inspect import planned
from ffn_surgery.commands.steps import Steps
from ffn_surgery.config import RunOptions
from ffn_surgery.data.sources import is_local, open_table
from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.converted import Converted
from ffn_surgery.exporting.hub import Repository
from ffn_surgery.exporting.output import Output
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.report.limits import require_known
from ffn_surgery.report.schema import Evaluation, Report
from ffn_surgery.runtime.progress import is_main_process, log
from ffn_surgery.tasks.choose import choose_tasks


def run(options: RunOptions) -> Report | Evaluation | None:
    """The report, or the result of a step that missed a limit. The first process has either."""
    steps = Steps(options)
    if not steps.is_finished("export"):
        _check_later_steps(steps)
    with steps.held():
        if is_main_process():
            recover.require_own_work(Output(steps.result("recover")))
        return _take(steps)


def _take(steps: Steps) -> Report | Evaluation | None:
    for command, work in (("convert", convert.run), ("recover", recover.run)):
        steps.take(command, work)
        done = steps.options[command]
        if done.limited and steps.is_finished(command):
            report = Converted.open(done.out, steps.options["export"]).report
            if report.missed:
                return report
    if not is_main_process():
        return None
    if not steps.is_finished("export"):
        steps.take("evaluate", lambda given: evaluate.run(given).write(steps.result("evaluate")))
        if (evaluation := Evaluation.read(steps.result("evaluate"))).missed:
            return evaluation
        wanted = steps.options["export"]
        if not (
            wanted.evaluation
            and Converted.open(wanted.converted, wanted).report.is_a_test(evaluation)
        ):
            steps.options["export"] = wanted.model_copy(update={"evaluation": None})
            log(
                "`evaluate` had no data or split of its own, or one with rows that were fitted, so "
                "its figures stay out of the report."
            )
    steps.take("export", export.run)
    return Converted.open(steps.options["export"].out, steps.options["export"]).report


def _check_later_steps(steps: Steps) -> None:
    """What would otherwise be found only after hours."""
    options = steps.options
    first = options["convert"]
    source = Source.locate(first.model, first.revision, first.trust_remote_code)
    Output.checked(options["export"].out, source)
    if options["recover"].control:
        raise SurgeryError("`run` cannot make a control.", "Use `recover --control` for that.")
    loader = Loader(source)
    if options["export"].format and (plan := planned(loader, first)[0]).sites:
        export.written(plan, loader, options["export"])
    for later in (options["recover"], options["evaluate"]):
        require_known(later)
        for task in choose_tasks(loader, later):
            if (data := task.options.data) and (is_local(data) or is_main_process()):
                open_table(task.options, bool(task.media), prose=task.packs_text)
    Repository.checked(options["export"], first.model)
