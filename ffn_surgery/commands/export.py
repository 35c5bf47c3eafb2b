"""`export`: write a converted model again, or a checkpoint as a model."""

import time
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ffn_surgery.config import ExportOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.converted import Converted
from ffn_surgery.exporting.hub import Repository
from ffn_surgery.exporting.output import Output
from ffn_surgery.exporting.row_records import RowRecords
from ffn_surgery.exporting.runtimes import RUNTIMES
from ffn_surgery.exporting.save import save
from ffn_surgery.exporting.targets import TARGETS, as_written
from ffn_surgery.models.load import Loader, weights_sha256
from ffn_surgery.models.source import Source
from ffn_surgery.report.schema import Evaluation, Report, Stage, provenance
from ffn_surgery.report.verdict import verdict_on
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.site import Plan
from ffn_surgery.training.checkpoints import Checkpoint, Start
from ffn_surgery.training.finish import GIVE_BASE, on_cpu


def run(options: ExportOptions) -> Report:
    started = time.monotonic()
    if checkpoint := Checkpoint.at(Path(options.converted)):
        start = checkpoint.state.start
        converted = _base(start, options)
        report = converted.report.followed_by(checkpoint.state.stage)
        original = Path(start.original) if start.original else None
        loader = converted.find_original(start.original) if report.is_control else converted.loader
    else:
        converted = Converted.open(options.converted, options)
        report, original, loader = converted.report, converted.local_original(), converted.loader
    output = Output.checked(options.out, *converted.sources, loader.source)
    dtype = getattr(torch, options.dtype) if options.dtype else None
    evaluation = _test(Path(options.evaluation), report) if options.evaluation else None
    hub_name = None if converted.home.folder else converted.home.name
    repository = Repository.checked(options, report.origin.name, hub_name)
    if report.is_control and (options.format or options.pad_to):
        raise SurgeryError("A control has no SwiGLU blocks.", "Leave out --format and --pad-to.")
    plan, runtime = written(report.plan, loader, options), RUNTIMES.get(options.format or "")

    with output.claimed():
        copies = 2 if runtime else 1
        output.require_space(
            copies * plan.parameters_after * (dtype or loader.weights.dtype).itemsize
        )
        with on_cpu(loader, checkpoint, plan, output) as (model, offload):
            sha256 = weights_sha256(model)
            if evaluation and evaluation.weights_sha256 != sha256:
                raise SurgeryError(
                    f"{options.evaluation} is not an evaluation of these weights.",
                    f"Run `evaluate {options.converted} --json` again, and give what that prints.",
                )
            if changed := report.is_of_other_weights(sha256):
                log("The weights have changed since they were measured, so those figures are void.")
            stage = Stage(
                command="export",
                weights_changed=changed,
                seconds=time.monotonic() - started,
                evaluation=evaluation,
                **provenance(options),
            )
            if repository and not options.allow_damaged:
                _require_undamaged(report.followed_by(stage))
            dtypes = Dtypes(dtype, are_imposed=True) if dtype else loader.dtypes(model)
            if plan != report.plan:
                model, dtypes = _rewritten(model, plan, loader, dtypes)
            report = report.model_copy(update={"plan": plan}).followed_by(stage)
            report = save(model, loader, report, dtypes, output, options.max_shard_size, offload)
            if runtime:
                runtime.write(model, output.staging)
        # First, so that the same command can be run again if it fails.
        if repository:
            repository.upload(output.staging)
        run_records = RowRecords(checkpoint.work if checkpoint else None)
        for records in (converted.row_records, run_records):
            RowRecords(output.work).copy_from(records, report)
        output.publish(original)
    return report


def written(plan: Plan, loader: Loader, options: ExportOptions) -> Plan:
    """The plan in the format and the widths that the options ask for."""
    if not (options.format or options.pad_to):
        return plan
    wanted, multiple = options.format or plan.format, 1
    if runtime := RUNTIMES.get(wanted):
        wanted, multiple = runtime.needs(plan, loader)
    return as_written(plan, loader, wanted, options.pad_to or multiple)


def _rewritten(
    model: PreTrainedModel, plan: Plan, loader: Loader, dtypes: Dtypes
) -> tuple[PreTrainedModel, Dtypes]:
    """It computes the same, unless the user asks for it to be rounded."""
    model = TARGETS[plan.format].model(model, plan, loader.probe.inputs, dtypes)
    if dtypes.are_imposed or all(w.equal(w.to(dtypes.of(w)).float()) for w in model.parameters()):
        return model, dtypes
    log(f"The {plan.format} format has new weights, so it is float32. --dtype rounds them.")
    return model, Dtypes(torch.float32)


def _require_undamaged(report: Report) -> None:
    if (verdict := verdict_on(report)) and verdict.is_damaged:
        raise SurgeryError(
            f"This model is badly damaged ({verdict.figure}), so it is not uploaded.",
            "Run `recover` on it, or convert with a limit such as --max kl=0.1. To upload it as it "
            "is, with a warning on its card, give --allow-damaged.",
        )


def _test(path: Path, report: Report) -> Evaluation:
    if not report.is_a_test(evaluation := report.checked(Evaluation.read(path))):
        raise SurgeryError(
            f"{path} is no test: {evaluation.fitted_share:.0%} of its data is training data, on "
            "which the model was fitted.",
            "Evaluate on rows that the model was not fitted on, or leave out --evaluation.",
        )
    return evaluation


def _base(start: Start, options: ExportOptions) -> Converted:
    if not options.base and start.revision is None and not Path(start.converted).is_dir():
        raise SurgeryError(f"This run began from {start.converted}, which is gone.", GIVE_BASE)
    where = (options.base, options.revision) if options.base else (start.converted, start.revision)
    return Converted.of(Source.locate(*where, options.trust_remote_code, may_be_adapter=True))
