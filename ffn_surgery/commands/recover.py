"""`recover`: end-to-end distillation from the original, on one process or many."""

import gc
import time
from collections.abc import Sequence

from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.checkpoint.save import save
from ffn_surgery.config import RecoverOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.precision import round_to
from ffn_surgery.progress import log
from ffn_surgery.report.samples import outputs, side_by_side
from ffn_surgery.report.schema import Report
from ffn_surgery.tasks.samples import Sample
from ffn_surgery.training.checkpoints import Checkpoint, Checkpoints
from ffn_surgery.training.finish import on_cpu
from ffn_surgery.training.launch import joined
from ffn_surgery.training.logbook import require_trackers
from ffn_surgery.training.recovery import Recovery
from ffn_surgery.training.state import State


def run(options: RecoverOptions) -> Report:
    started = time.monotonic()
    if options.control and not options.label_weight:
        raise SurgeryError(
            "--control needs labels: distilled from itself, the original would stay as it is.",
            "Give both runs a --label-weight, or compare with the original as it is.",
        )
    converted = Converted.open(options.converted, options)
    original = converted.find_original(options.original)
    output = Output.checked(options.out, converted.loader.source, original.source)
    task = converted.loader.task(options)

    with (
        joined(options.device, options.tracker, output.work) as cluster,
        output.claimed(cluster.team),
    ):
        require_trackers(options.tracker, cluster)
        checkpoints = Checkpoints(output.checkpoints, cluster.team, options.keep_checkpoints)
        recovery = Recovery(
            options, converted, original, task, output, cluster, checkpoints, started
        )
        state, samples = recovery.run()
        # The models' hooks hold them in cycles, and the export needs the room.
        gc.collect()
        if not state.best_step:
            log("No step beat the starting model, so it is kept. Try a lower --learning-rate.")

        return cluster.team.first(lambda: _finish(recovery, state, samples))


def _finish(recovery: Recovery, state: State, samples: Sequence[Sample]) -> Report:
    report, output, loader = recovery.converted.report, recovery.output, recovery.student
    original, dtype = recovery.original, loader.source.dtype

    if not report.origin.card:
        # Earlier releases did not record it.
        origin = report.origin.model_copy(update=original.for_the_card)
        report = report.model_copy(update={"origin": origin})

    def original_outputs() -> list[str]:
        with on_cpu(original, None, report.plan, output) as (model, _):
            return outputs(recovery.task, model, samples)

    originals = original_outputs() if samples else []
    best = Checkpoint.open(recovery.checkpoints.path(state.best_step))
    with on_cpu(loader, best, report.plan, output) as (model, scratch):
        round_to(model, dtype)
        shown = side_by_side(samples, originals, outputs(recovery.task, model, samples))
        report = report.followed_by(state.but({"after": state.best, "samples": shown}).stage)
        save(model, loader, report, dtype, output, scratch=scratch)
    output.publish(original.source.folder)
    recovery.checkpoints.discard_all()
    return report
