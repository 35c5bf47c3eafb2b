"""Which errors in an MLP's output change the model's predictions: in which rows and directions."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError
from ffn_surgery.modeling_swiglu import module_at
from ffn_surgery.progress import progress
from ffn_surgery.surgery.site import Site
from ffn_surgery.tasks.batch import Batch, count_tokens, take_tokens
from ffn_surgery.tasks.task import Task

# A (d, d) covariance needs several times d rows. Beyond that, more rows add little.
_ROWS_PER_FEATURE = 8
# One draw of a row's gradient is noisy, and errors are not small, so its size is tempered.
_POWER = 0.5
# Every real row counts for this share of the mean as well, even if no output depends on it.
_FLOOR = 0.5
_LEAST_DISTINCT_ROWS, _TOKENS_PER_DISTINCT_ROW = 128, 1000


@dataclass
class Sensitivity:
    """`metric` is the Fisher metric, (d, d). `sizes` has each row's gradient norm, by batch.

    An MLP is `irregular` if some pass did not call it exactly once.
    """

    metric: Tensor
    sizes: dict[int, Tensor] = field(default_factory=dict)
    irregular: bool = False
    distinct: set[float] = field(default_factory=set)

    def _measured(self, index: int, count: int) -> Tensor | None:
        sizes = self.sizes.get(index)
        return sizes if sizes is not None and len(sizes) == count else None

    def real_rows(self, index: int, batch: Batch, count: int) -> Tensor:
        """Padding has no gradient, wherever and in whatever order an MLP sees it."""
        sizes = self._measured(index, count) if batch.padded else None
        return torch.ones(count, dtype=torch.bool) if sizes is None else sizes > 0

    def importance(self, index: int, count: int) -> Tensor:
        sizes = self._measured(index, count)
        return torch.zeros(count) if sizes is None else sizes ** (2 * _POWER)


def with_floor(importance: Tensor) -> Tensor:
    """Weights with a mean of 1."""
    weights = importance / importance.mean().clamp(min=1e-30) + _FLOOR
    return weights / weights.mean()


def sensitivities(
    model: PreTrainedModel,
    task: Task,
    batches: Sequence[Batch],
    sites: Sequence[Site],
    generator: torch.Generator,
) -> dict[Site, Sensitivity]:
    """Where tokens differ in how much they matter, as a class token does, all are measured."""
    rows = _ROWS_PER_FEATURE * max(site.features for site in sites)
    leading = len(take_tokens(batches, rows)) if task.even else len(batches)
    measured = [index for index, batch in enumerate(batches) if index < leading or batch.padded]
    found = {site: Sensitivity(torch.zeros(site.features, site.features)) for site in sites}
    # The gradient of a zero added to the output is safe from in-place steps on that output.
    taps: dict[Site, list[Tensor]] = defaultdict(list)

    def tap(site: Site, module: object, args: object, output: Tensor) -> Tensor:
        if len(found[site].distinct) < _LEAST_DISTINCT_ROWS:
            found[site].distinct.update(output.detach().sum(-1).flatten()[:1000].tolist())
        taps[site].append(torch.zeros_like(output, requires_grad=True))
        return output + taps[site][-1]

    with ExitStack() as stack, torch.enable_grad():
        advance = stack.enter_context(progress("Measuring sensitivity", len(measured)))
        for site in sites:
            hook = partial(tap, site)
            stack.enter_context(module_at(model, site.second).register_forward_hook(hook))
        for index in measured:
            taps.clear()
            # A batch that is measured only for its padding leaves the random stream alone.
            draws = generator if index < leading else torch.Generator().manual_seed(index)
            loss = task.loss.probe(task.predict(model, batches[index]), draws)
            if loss.requires_grad:
                loss.backward(inputs=[each for calls in taps.values() for each in calls])
            for site, sensitivity in found.items():
                sensitivity.irregular |= len(taps[site]) != 1
                if taps[site]:
                    gradient = torch.cat([_gradient(each) for each in taps[site]])
                    sizes = sensitivity.sizes[index] = gradient.norm(dim=1).cpu()
                    if not task.even:
                        gradient *= (sizes.clamp(min=1e-20) ** (_POWER - 1)).to(gradient)[:, None]
                    if index < leading:
                        sensitivity.metric += (gradient.T @ gradient).cpu()
            advance(1)
    _require_exercised(found, count_tokens(batches))
    return found


def _gradient(tap: Tensor) -> Tensor:
    gradient = torch.zeros_like(tap) if tap.grad is None else tap.grad
    return gradient.reshape(-1, tap.shape[-1]).nan_to_num(0, 0, 0)


def _require_exercised(found: dict[Site, Sensitivity], tokens: int) -> None:
    """A tower that the data hardly reaches would be fitted to nothing, and measured on the same."""
    least = max(1, min(_LEAST_DISTINCT_ROWS, tokens // _TOKENS_PER_DISTINCT_ROW))
    for site, sensitivity in found.items():
        if not site.routed and len(sensitivity.distinct) < least:
            raise SurgeryError(
                f"The data gives {site.first} only {len(sensitivity.distinct)} different inputs.",
                "Give data that varies what this part of the model sees, or leave the part as it "
                f"is with `--exclude {site.layer.rpartition('.')[0]}`.",
            )
