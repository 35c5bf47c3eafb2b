"""Make a model of a checkpoint: the model that its run started from, with the trained weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from ffn_surgery.data.batch import Sample
from ffn_surgery.errors import SurgeryError
from ffn_surgery.evaluation.assess import Apart
from ffn_surgery.exporting.output import Output
from ffn_surgery.exporting.save import save
from ffn_surgery.models.load import Loader, weights_sha256
from ffn_surgery.report.schema import Report
from ffn_surgery.report.shown import Described, describe, side_by_side
from ffn_surgery.runtime.memory import available_memory
from ffn_surgery.runtime.offload import Offload
from ffn_surgery.runtime.precision import round_to
from ffn_surgery.surgery.site import Plan
from ffn_surgery.training.checkpoints import Checkpoint, State
from ffn_surgery.training.recovery import Recovery
from ffn_surgery.training.replica import trained_weights

GIVE_BASE = "Give --base the converted model that `recover` was run on."
# The model in float32 and rounded, and the export once it is loaded to be checked.
_BYTES_PER_PARAMETER = 12


@contextmanager
def on_cpu(
    loader: Loader, checkpoint: Checkpoint | None, plan: Plan, output: Output
) -> Iterator[tuple[PreTrainedModel, Offload]]:
    """The model in float32, and the files that hold it if memory cannot."""
    needed = _BYTES_PER_PARAMETER * plan.parameters_after
    offload = Offload(output.work, needed > available_memory())
    with offload.trimmer.running():
        model = loader.model(torch.device("cpu"), offload)
        if checkpoint:
            if weights_sha256(model) != checkpoint.state.start.weights_sha256:
                raise SurgeryError(
                    f"The weights of {loader.source.name} are not those that the run began with.",
                    GIVE_BASE,
                )
            trained = trained_weights(model, **checkpoint.state.trains)
            checkpoint.read_into({f"weights/{name}": each for name, each in trained.items()})
        yield model, offload


def finish(
    recovery: Recovery, state: State, samples: Sequence[Sample], apart: Sequence[Apart]
) -> Report:
    """Write the best checkpoint as OUT."""
    report, output, loader = recovery.converted.report, recovery.output, recovery.student
    original = recovery.original

    if not report.origin.card and recovery.has_original:
        # Earlier releases did not record it.
        origin = report.origin.model_copy(update=original.for_the_card)
        report = report.model_copy(update={"origin": origin})

    def original_outputs() -> Described:
        with on_cpu(original, None, report.plan, output) as (model, _):
            return describe(recovery.task, model, samples, apart)

    originals = original_outputs() if samples or apart else ([], [])
    best = Checkpoint.open(recovery.checkpoints.path(state.best_step))
    with on_cpu(loader, best, report.plan, output) as (model, offload):
        round_to(model, dtypes := loader.dtypes(model))
        shown = side_by_side(
            samples, apart, originals, describe(recovery.task, model, samples, apart)
        )
        report = report.followed_by(state.but({"after": state.best} | shown).stage)
        report = save(model, loader, report, dtypes, output, offload=offload)
    output.publish(recovery.original_folder)
    recovery.checkpoints.discard_all()
    return report
