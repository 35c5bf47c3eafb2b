"""Make a model of a checkpoint: the model that its run started from, with the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from ffn_surgery.checkpoint.load import Loader, weights_sha256
from ffn_surgery.checkpoint.output import Output
from ffn_surgery.errors import SurgeryError
from ffn_surgery.memory import available_memory
from ffn_surgery.scratch import Scratch
from ffn_surgery.surgery.site import Plan
from ffn_surgery.training.checkpoints import Checkpoint, named
from ffn_surgery.training.replica import trained_weights

GIVE_BASE = "Give --base the converted model that `recover` was run on."
# The model in float32 and rounded, and the export once it is loaded to be checked.
_BYTES_PER_PARAMETER = 12


@contextmanager
def on_cpu(
    loader: Loader, checkpoint: Checkpoint | None, plan: Plan, output: Output
) -> Iterator[tuple[PreTrainedModel, Scratch]]:
    """The model in float32, and the files that hold it if memory cannot."""
    needed = _BYTES_PER_PARAMETER * plan.parameters_after
    scratch = Scratch(output.work, needed > available_memory())
    with scratch.trimmer.running():
        model = loader.model(torch.device("cpu"), scratch)
        if checkpoint:
            if weights_sha256(model) != checkpoint.state.start.weights_sha256:
                raise SurgeryError(
                    f"The weights of {loader.source.name} are not those that the run began with.",
                    GIVE_BASE,
                )
            checkpoint.read_into(named("weights", trained_weights(model)))
        yield model, scratch
