"""The Fisher metric of each MLP's output: which errors there change the model's predictions."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.progress import progress
from ffn_surgery.surgery.site import Site
from ffn_surgery.tasks.task import Batch, Task, take_tokens

# A (d, d) covariance needs several times d rows. Beyond that, more rows add little.
ROWS_PER_FEATURE = 8


def fisher_metrics(
    model: PreTrainedModel,
    task: Task,
    batches: Sequence[Batch],
    sites: Sequence[Site],
    generator: torch.Generator,
) -> dict[Site, Tensor]:
    """The sum of g gᵀ over tokens, where g is the gradient for labels drawn from the model."""
    batches = take_tokens(batches, ROWS_PER_FEATURE * max(site.features for site in sites))
    metrics = {site: torch.zeros(site.features, site.features) for site in sites}
    # The gradient of a zero added to the output is safe from in-place steps on that output.
    taps: dict[Site, Tensor] = {}

    def tap(site: Site, module: object, args: object, output: Tensor) -> Tensor:
        taps[site] = torch.zeros_like(output, requires_grad=True)
        return output + taps[site]

    with ExitStack() as stack, torch.enable_grad():
        advance = stack.enter_context(progress("Measuring sensitivity", len(batches)))
        for site in sites:
            second = model.base_model.get_submodule(site.second)
            stack.enter_context(second.register_forward_hook(partial(tap, site)))
        for batch in batches:
            batch = batch.to(model.device)
            loss = task.sampled_loss(task.predict(model, batch), generator)
            gradients = torch.autograd.grad(loss, list(taps.values()), materialize_grads=True)
            for site, gradient in zip(taps, gradients, strict=True):
                rows = batch.unmasked(gradient)
                metrics[site] += (rows.T @ rows).cpu()
            advance(1)
    return metrics
