"""Make a model of a checkpoint: the model that its run started from, with the trained weights."""

from pathlib import Path

import torch

from ffn_surgery.checkpoint.load import Loader, weights_sha256
from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.save import save
from ffn_surgery.config import SHARD_SIZE
from ffn_surgery.errors import SurgeryError
from ffn_surgery.memory import available_memory
from ffn_surgery.report.schema import Report
from ffn_surgery.scratch import Scratch
from ffn_surgery.training.checkpoints import Checkpoint, named
from ffn_surgery.training.replica import trained_weights

GIVE_BASE = "Give --base the converted model that `recover` was run on."
# The model in float32 and rounded, and the export once it is loaded to be checked.
_BYTES_PER_PARAMETER = 12


def write_model(
    loader: Loader,
    checkpoint: Checkpoint | None,
    report: Report,
    dtype: torch.dtype,
    output: Output,
    local_original: Path | None,
    shard_size: str = SHARD_SIZE,
) -> None:
    parameters = report.plan.parameters_after
    output.require_space(parameters * dtype.itemsize)
    scratch = Scratch(output.work, _BYTES_PER_PARAMETER * parameters > available_memory())
    with scratch.trimmer.running():
        model = loader.model(torch.device("cpu"), scratch)
        if checkpoint:
            if weights_sha256(model) != checkpoint.state.start.weights_sha256:
                raise SurgeryError(
                    f"The weights of {loader.source.name} are not those that the run began with.",
                    GIVE_BASE,
                )
            checkpoint.read_into(named("weights", trained_weights(model)))
        save(model, loader, report, dtype, output, local_original, shard_size, scratch)
