"""`recover`: end-to-end distillation from the original, on one process or many."""

import gc
import time

from ffn_surgery.config import RecoverOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.converted import GIVE_ORIGINAL, Converted
from ffn_surgery.exporting.output import Output
from ffn_surgery.report.limits import require_known
from ffn_surgery.report.schema import Report
from ffn_surgery.runtime.progress import log
from ffn_surgery.tasks.choose import choose_tasks
from ffn_surgery.training.checkpoints import Checkpoints, require_own_checkpoints
from ffn_surgery.training.finish import finish
from ffn_surgery.training.launch import joined
from ffn_surgery.training.metrics import require_own_log, require_trackers
from ffn_surgery.training.recovery import Recovery

_EVALUATIONS_WITH_A_LIMIT = 20


def run(options: RecoverOptions) -> Report:
    started = time.monotonic()
    require_known(options)
    if options.limited and "evaluations" not in options.model_fields_set:
        options = options.model_copy(update={"evaluations": _EVALUATIONS_WITH_A_LIMIT})
    if options.control and not options.label_weight:
        raise SurgeryError(
            "--control needs labels: distilled from itself, the original would stay as it is.",
            "Give both runs a --label-weight, or compare with the original as it is.",
        )
    converted = Converted.open(options.converted, options)
    original = converted.comparable_original(options.original)
    if isinstance(original, SurgeryError):
        options, original = _on_labels(options, converted, original), converted.loader
    if options.breadth and options.label_weight:
        raise SurgeryError(
            "What probes beyond the data has no labels to train on.",
            "Leave out --breadth or --label-weight.",
        )
    output = Output.checked(options.out, *converted.sources, original.source)
    tasks = choose_tasks(converted.loader, options)

    with (
        joined(options.device, options.tracker, output.work) as cluster,
        output.claimed(cluster.world),
    ):
        cluster.world.on_main(lambda: require_own_work(output))
        require_trackers(options.tracker, cluster)
        checkpoints = Checkpoints(output.checkpoints, cluster.world, options.keep_checkpoints)
        recovery = Recovery(
            options, converted, original, tasks, output, cluster, checkpoints, started
        )
        state, samples, apart = recovery.run()
        # The models' hooks hold them in cycles, and the export needs the room.
        gc.collect()
        if options.limited and not state.step:
            log("The model meets the limits as it is.")
        elif not state.best_step:
            log("No step beat the starting model, so it is kept. " + _what_to_try(options))

        return cluster.world.on_main(lambda: finish(recovery, state, samples, apart))


def _on_labels(options: RecoverOptions, converted: Converted, why: SurgeryError) -> RecoverOptions:
    """With no original to learn from, the model's own start is its teacher."""
    if options.control:
        raise SurgeryError(why.cause, "A control is the original. Leave out --control.")
    if not options.label_weight:
        # For a model that nothing else has trained, labels are not what the user came for.
        if "label_weight" in options.model_fields_set or not converted.is_tuned():
            raise SurgeryError(why.cause, f"{GIVE_ORIGINAL} Or train on labels: --label-weight 1.")
        options = options.model_copy(update={"label_weight": 1.0})
    log(f"{why.cause} It is trained on the data's labels.")
    return options


def _what_to_try(options: RecoverOptions) -> str:
    return "Leave out --learning-rate." if options.learning_rate else "Give more --tokens."


def require_own_work(output: Output) -> None:
    """Another trainer may have left its files under the names that a recovery needs."""
    require_own_log(output.work)
    require_own_checkpoints(output.checkpoints)
