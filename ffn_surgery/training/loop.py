"""Distil the original into the converted model end to end, and keep the best weights seen."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.config import RecoverOptions
from ffn_surgery.precision import round_to
from ffn_surgery.progress import log, progress
from ffn_surgery.report.schema import CurvePoint, Metrics
from ffn_surgery.schedule import evenly_spaced, rate_factor
from ffn_surgery.tasks.batch import Batch, Corpus, count_tokens
from ffn_surgery.tasks.compare import compare
from ffn_surgery.tasks.task import Task
from ffn_surgery.team import Team

_GRADIENT_NORM = 1.0
_RELATIVE_RATE = 3e-4


@dataclass(frozen=True)
class Outcome:
    before: Metrics
    after: Metrics
    curve: list[CurvePoint]
    tokens: int


class _Predictor(nn.Module):
    """What DDP wraps. It is given a function, since DDP would take a batch apart to move it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, predict: Callable[[nn.Module], Any]) -> Any:
        return predict(self.model)


def train(
    model: PreTrainedModel,
    original: PreTrainedModel,
    task: Task,
    corpus: Corpus,
    dtype: torch.dtype,
    options: RecoverOptions,
    accelerator: Accelerator,
    team: Team,
) -> Outcome:
    """Leave in `model` the weights with the lowest held-out loss, which may be its own."""
    loss = task.loss.name
    weights = _unfreeze(model)
    rate = options.learning_rate or _default_rate(weights)
    optimizer = torch.optim.Adam(weights, rate, betas=(0.9, 0.99), fused=True)
    steps = _steps(corpus.train, team.size * options.accumulation, options.seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: rate_factor(s, len(steps)))

    def measure() -> Metrics:
        # Candidates are judged as they would be saved: rounding can undo a small gain.
        with _as_exported(model, weights, dtype):
            return compare(task, model, original, corpus.held_out, team)

    before = best = measure()
    best_weights, curve, seen = (
        _snapshot(weights),
        [CurvePoint(tokens=0, **{loss: before[loss]})],
        0,
    )
    log(f"{len(steps)} steps, peak learning rate {rate:.1e}, world size {team.size}")
    log(f"Held-out loss {before[loss]:.4f} at the start")
    # accelerate patches mixed precision into the module that it is given. Measuring needs none.
    parallel, optimizer = accelerator.prepare(_Predictor(model), optimizer)
    evaluations = evenly_spaced(options.evaluations, len(steps))
    with progress("Recovering", len(steps)) as advance:
        for index, step in enumerate(steps):
            _accumulate(parallel, original, task, step, team, accelerator)
            norm = accelerator.clip_grad_norm_(weights, _GRADIENT_NORM)
            # With float16 mixed precision, the scaler skips such a step and carries on.
            if not math.isfinite(norm) and accelerator.scaler is None:
                log(f"Stopped at step {index}: the gradient is not finite. Lower --learning-rate.")
                break
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            seen += count_tokens(step)
            if index in evaluations:
                metrics = measure()
                curve.append(CurvePoint(tokens=seen, **{loss: metrics[loss]}))
                log(f"Held-out loss {metrics[loss]:.4f} after {seen:,} tokens")
                if metrics[loss] < best[loss]:
                    best, best_weights = metrics, _snapshot(weights)
            advance(1)

    if best is before:
        log("No step beat the starting model, so it is kept. Try a lower --learning-rate.")
    _restore(weights, best_weights)
    model.requires_grad_(False)
    return Outcome(before, best, curve, seen)


def _unfreeze(model: PreTrainedModel) -> list[nn.Parameter]:
    """All but the embeddings and the output head, whose rare rows a short run would only harm."""
    model.requires_grad_(True)
    for module in model.modules():
        if isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            module.requires_grad_(False)
    return [weight for weight in model.parameters() if weight.requires_grad]


def _default_rate(weights: Sequence[Tensor]) -> float:
    """Adam's steps ignore the weights' scale, which differs severalfold between model families."""
    sizes = [float(weight.detach().square().mean().sqrt()) for weight in weights if weight.ndim > 1]
    return _RELATIVE_RATE * statistics.median(sizes)


def _steps(batches: Sequence[Batch], per_step: int, seed: int) -> list[list[Batch]]:
    order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(seed))
    return [[batches[index] for index in group.tolist()] for group in order.split(per_step)]


def _accumulate(
    parallel: nn.Module,
    original: PreTrainedModel,
    task: Task,
    step: list[Batch],
    team: Team,
    accelerator: Accelerator,
) -> None:
    """The gradient of the mean loss over the step's predictions, however they are shared out."""
    mine = team.share(step)
    # DDP averages over processes. One without a batch must still take part, with weight zero.
    scale = team.size / sum(batch.predictions for batch in step) if mine else 0.0
    for remaining, batch in reversed(list(enumerate(mine or step[:1]))):
        with torch.no_grad(), accelerator.autocast():
            wanted = task.predict(original, batch)
        with accelerator.no_sync(parallel) if remaining else nullcontext():
            predicted = parallel(partial(task.predict, batch=batch))
            loss = task.loss.between(predicted, wanted).mean() * batch.predictions * scale
            # `accelerator.backward` would also divide by the launcher's accumulation setting.
            accelerator.backward(loss * accelerator.gradient_accumulation_steps)


def _snapshot(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.detach().to("cpu", copy=True) for weight in weights]


@torch.no_grad()
def _restore(weights: Sequence[Tensor], snapshot: Sequence[Tensor]) -> None:
    for weight, saved in zip(weights, snapshot, strict=True):
        weight.copy_(saved)


@contextmanager
def _as_exported(
    model: nn.Module, weights: list[nn.Parameter], dtype: torch.dtype
) -> Iterator[None]:
    if dtype == torch.float32:
        yield
        return
    exact = _snapshot(weights)
    round_to(model, dtype)
    yield
    _restore(weights, exact)
