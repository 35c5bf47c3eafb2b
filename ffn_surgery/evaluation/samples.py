"""The original's and the new model's outputs on the same samples."""

from collections.abc import Sequence
from typing import Any

import torch

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.runtime.progress import log
from ffn_surgery.tasks.samples import Sample
from ffn_surgery.tasks.task import Task


@torch.no_grad()
def outputs(task: Task, model: Any, samples: Sequence[Sample]) -> list[str]:
    """Not every model can write, and hours of work are not thrown away for that."""
    try:
        with explained("The report has no sample outputs", ""):
            texts = task.describe(model, [each.example for each in samples]) if samples else []
    except SurgeryError as error:
        log(error.cause)
        return []
    # A model that writes may copy what it reads.
    private = task.options.prefix.strip()
    return [text.replace(private, "PREFIX") for text in texts] if private else texts
