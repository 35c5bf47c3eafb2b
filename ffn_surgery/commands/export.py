"""`export`: write a converted model again, in another dtype or shard size."""

import time

import torch

from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.checkpoint.save import save
from ffn_surgery.config import ExportOptions
from ffn_surgery.report.schema import Report, Stage, provenance


def run(options: ExportOptions) -> Report:
    started = time.monotonic()
    converted = Converted.open(options.converted, options)
    loader = converted.loader
    output = Output.checked(options.out, loader.source)
    dtype = getattr(torch, options.dtype) if options.dtype else loader.source.dtype

    with output.claimed():
        output.require_space(converted.report.plan.parameters_after * dtype.itemsize)
        model = loader.model(torch.device("cpu"))
        stage = Stage(command="export", seconds=time.monotonic() - started, **provenance(options))
        report = converted.report.followed_by(stage)
        save(
            model, loader, report, dtype, output, converted.local_original(), options.max_shard_size
        )
    return report
