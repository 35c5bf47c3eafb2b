"""Measure a model against its original."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from ffn_surgery.progress import Advance
from ffn_surgery.tasks.task import Batch, Task
from ffn_surgery.team import SOLO, Team


@torch.no_grad()
def compare(
    task: Task,
    model: PreTrainedModel,
    original: PreTrainedModel,
    batches: Sequence[Batch],
    team: Team = SOLO,
    advance: Advance = lambda amount: None,
) -> dict[str, float]:
    """The task's metrics. Every process of the team gets the same answer."""

    def tally(batch: Batch) -> list[float]:
        batch = batch.to(model.device)
        sums = task.tally(batch, task.predict(model, batch), task.predict(original, batch))
        advance(1)
        return sums.tolist()

    return task.summarise(torch.tensor(team.map(tally, batches), dtype=torch.float64).sum(0))
