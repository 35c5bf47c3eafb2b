"""`export`: write a converted model again, or a checkpoint as a model."""

import time
from pathlib import Path

import torch

from ffn_surgery.checkpoint.hub import Repository
from ffn_surgery.checkpoint.load import weights_sha256
from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.checkpoint.save import save
from ffn_surgery.checkpoint.source import Source
from ffn_surgery.config import ExportOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.report.schema import Evaluation, Report, Stage, provenance
from ffn_surgery.training.checkpoints import Checkpoint
from ffn_surgery.training.finish import GIVE_BASE, on_cpu
from ffn_surgery.training.state import Start


def run(options: ExportOptions) -> Report:
    started = time.monotonic()
    if checkpoint := Checkpoint.at(Path(options.converted)):
        start = checkpoint.state.start
        converted = _base(start, options)
        report = converted.report.followed_by(checkpoint.state.stage)
        original = Path(start.original) if start.original else None
        loader = converted.find_original(start.original) if report.is_control else converted.loader
    elif options.base:
        raise SurgeryError(f"{options.converted} is not a checkpoint.", "Leave out --base.")
    else:
        converted = Converted.open(options.converted, options)
        report, original, loader = converted.report, converted.local_original(), converted.loader
    output = Output.checked(options.out, converted.loader.source, loader.source)
    dtype = getattr(torch, options.dtype) if options.dtype else loader.source.dtype
    evaluation = Evaluation.read(Path(options.evaluation)) if options.evaluation else None
    hub_name = None if converted.loader.source.folder else converted.loader.source.name
    repository = Repository.checked(options, report.origin.name, hub_name)

    with output.claimed():
        output.require_space(report.plan.parameters_after * dtype.itemsize)
        with on_cpu(loader, checkpoint, report.plan, output) as (model, scratch):
            if evaluation and evaluation.weights_sha256 != weights_sha256(model):
                raise SurgeryError(
                    f"{options.evaluation} is not an evaluation of these weights.",
                    f"Run `evaluate {options.converted} --json` again, and give what that prints.",
                )
            seconds, fields = time.monotonic() - started, provenance(options)
            stage = Stage(command="export", seconds=seconds, evaluation=evaluation, **fields)
            report = report.followed_by(stage)
            save(model, loader, report, dtype, output, options.max_shard_size, scratch)
        # First, so that the same command can be run again if it fails.
        if repository:
            repository.upload(output.staging)
        output.publish(original)
    return report


def _base(start: Start, options: ExportOptions) -> Converted:
    if options.base:
        return Converted.open(options.base, options)
    if start.revision is None and not Path(start.converted).is_dir():
        raise SurgeryError(f"This run began from {start.converted}, which is gone.", GIVE_BASE)
    return Converted.of(Source.locate(start.converted, start.revision, options.trust_remote_code))
