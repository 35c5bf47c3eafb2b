"""`export`: write a converted model again, or a checkpoint as a model."""

import time
from pathlib import Path

import torch

from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.checkpoint.source import Source
from ffn_surgery.config import ExportOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.report.schema import Report, Stage, provenance
from ffn_surgery.training.checkpoints import Checkpoint
from ffn_surgery.training.finish import GIVE_BASE, write_model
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

    with output.claimed():
        stage = Stage(command="export", seconds=time.monotonic() - started, **provenance(options))
        report = report.followed_by(stage)
        write_model(loader, checkpoint, report, dtype, output, original, options.max_shard_size)
    return report


def _base(start: Start, options: ExportOptions) -> Converted:
    if options.base:
        return Converted.open(options.base, options)
    if start.revision is None and not Path(start.converted).is_dir():
        raise SurgeryError(f"This run began from {start.converted}, which is gone.", GIVE_BASE)
    return Converted.of(Source.locate(start.converted, start.revision, options.trust_remote_code))
