"""`recover`: end-to-end distillation from the original, on one process or many."""

import gc
import time

from ffn_surgery.config import RecoverOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.converted import Converted
from ffn_surgery.exporting.output import Output
from ffn_surgery.report.schema import Report
from ffn_surgery.runtime.progress import log
from ffn_surgery.tasks.choose import choose_task
from ffn_surgery.training.checkpoints import Checkpoints, require_own_checkpoints
from ffn_surgery.training.finish import finish
from ffn_surgery.training.launch import joined
from ffn_surgery.training.metrics import require_own_log, require_trackers
from ffn_surgery.training.recovery import Recovery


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
    task = choose_task(converted.loader, options)

    with (
        joined(options.device, options.tracker, output.work) as cluster,
        output.claimed(cluster.world),
    ):
        cluster.world.on_main(lambda: require_own_work(output))
        require_trackers(options.tracker, cluster)
        checkpoints = Checkpoints(output.checkpoints, cluster.world, options.keep_checkpoints)
        recovery = Recovery(
            options, converted, original, task, output, cluster, checkpoints, started
        )
        state, samples = recovery.run()
        # The models' hooks hold them in cycles, and the export needs the room.
        gc.collect()
        if not state.best_step:
            log("No step beat the starting model, so it is kept. " + _what_to_try(options))

        return cluster.world.on_main(lambda: finish(recovery, state, samples))


def _what_to_try(options: RecoverOptions) -> str:
    return "Leave out --learning-rate." if options.learning_rate else "Give more --tokens."


def require_own_work(output: Output) -> None:
    """Another trainer may have left its files under the names that a recovery needs."""
    require_own_log(output.work)
    require_own_checkpoints(output.checkpoints)
