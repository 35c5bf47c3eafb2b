"""Measure a model against its original."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ffn_surgery.data.batch import Batch, Sample
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.evaluation.head import Head, Logits, slices
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.progress import Advance, log
from ffn_surgery.tasks.statistics import Statistics, mean, ratio
from ffn_surgery.tasks.task import Task, by_example

_POSITION_EDGES = 0, 16, 64, 256, 1024, 4096
_POSITIONS = [
    *(f"{low}-{high - 1}" for low, high in pairwise(_POSITION_EDGES)),
    f"{_POSITION_EDGES[-1]}+",
]
LATENCY, LABEL_LOSS = "latency_ms", "label_loss"


type Seen = dict[str, Sequence[Any]]


def compare(
    task: Task, model: nn.Module, original: nn.Module, batches: Sequence[Batch]
) -> dict[str, float]:
    return values_of(summary(task, batches, observations(task, model, original, batches)))


def values_of(found: Statistics) -> dict[str, float]:
    """The metrics that follow from the weights alone."""
    return {name: each.value for name, each in found.items() if LATENCY not in name}


@torch.no_grad()
def observations(
    task: Task,
    model: nn.Module,
    original: nn.Module | None,
    batches: Sequence[Batch],
    world: World = ONE_PROCESS,
    advance: Advance = lambda amount: None,
    head: Head | None = None,
    on_labels: bool = False,
) -> list[Seen]:
    """What the metrics need of each batch. Every process gets the same.

    Given its `head`, a vocabulary is scored a slice of a batch at a time. `on_labels` adds the loss
    on the task's labels.
    """
    models = {"": model} | ({} if original is None else {"original_": original})

    def observe(batch: Batch) -> Seen:
        if head is None:
            seen = observe_part(batch, lambda who, part: task.predict(models[who], part))
        else:
            logits = {who: head.logits(each, batch) for who, each in models.items()}
            parts = [
                observe_part(part, partial(_of_rows, logits, rows))
                for part, rows in slices(batch, logits[""])
            ]
            # All that a token task observes is sums and counts.
            seen = {name: list(np.sum([part[name] for part in parts], 0)) for name in parts[0]}
        advance(1)
        return seen

    def observe_part(batch: Batch, predict: Callable[[str, Batch], Any]) -> Seen:
        seen: Seen = {}
        predicted = {}
        # Whichever runs second finds warm caches, so they take turns if they may.
        for who in sorted(models, reverse=bool(batch.seed % 2) and not world.in_step):
            predicted[who], elapsed = _timed(partial(predict, who, batch), models[who])
            seen[who + LATENCY] = [elapsed]
            seen[who + "answers"] = task.answers(models[who], batch, predicted[who])
        if original is not None:
            seen |= _distances(task, batch, predicted[""], predicted["original_"])
        if on_labels and (given := task.labels(batch)):
            for who, each in predicted.items():
                seen[who + LABEL_LOSS] = [(float(given.loss(each)), given.size)]
        return seen

    return world.map(observe, batches)


def summary(task: Task, batches: Sequence[Batch], observed: Sequence[Seen]) -> Statistics:
    """With an original, each of a model's own metrics has an `original_` and a `_change` too."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for seen in observed:
        for name, values in seen.items():
            columns[name] += values
    labels = [label for batch in batches for label in batch.labels or [None] * batch.examples]

    def own_metrics(who: str) -> Statistics:
        answers, times = columns.pop(who + "answers"), columns.pop(who + LATENCY)
        # The first pass pays for starting up.
        return (task.score(answers, labels) if answers else {}) | {
            LATENCY: mean(times[1:] or times)
        }

    if "original_answers" not in columns:
        return own_metrics("")
    contrast = (
        task.contrast(columns["answers"], columns["original_answers"]) if columns["answers"] else {}
    )
    new, old = own_metrics(""), own_metrics("original_")
    distances = {name: ratio(pairs) for name, pairs in columns.items()}
    found = {name: each for name, each in distances.items() if each.rows[:, 1].any()} | contrast
    for name, each in new.items():
        found[name], found[f"original_{name}"] = each, old[name]
        found[f"{name}_change"] = each.minus(old[name])
    if "perplexity" in new:
        found["perplexity_ratio"] = new["perplexity"].over(old["perplexity"])
    if task.answers_in_parts:
        found["answer_agreement"] = mean([same == all_ for same, all_ in columns["agreement"]])
    return found


def _of_rows(logits: dict[str, Logits], rows: slice, who: str, part: Batch) -> Tensor:
    return logits[who].of(rows).log_probabilities()


def _timed(predict: Callable[[], Any], model: nn.Module) -> tuple[Any, float]:
    started = time.perf_counter()
    predicted = predict()
    if (device := next(model.parameters()).device).type != "cpu":
        torch.accelerator.synchronize(device)
    return predicted, 1000 * (time.perf_counter() - started)


def _distances(task: Task, batch: Batch, predicted: Any, original: Any) -> Seen:
    """For each name, every example's sum and count."""
    name, losses = task.loss.name, task.loss.between(predicted, original).cpu()

    def summed(values: Tensor, counted: Tensor | None = None) -> Sequence[Any]:
        counted = torch.ones_like(losses) if counted is None else counted
        # Small tensors that outlived their batch would pin the heap that its logits used.
        return by_example(batch, torch.stack([values * counted, counted], 1)).tolist()

    found = {name: summed(losses)}
    if batch.mask is not None:
        positions = batch.mask.nonzero()[:, 1].contiguous()
        buckets = torch.bucketize(positions, torch.tensor(_POSITION_EDGES[1:]), right=True)
        inside = functional.one_hot(buckets, len(_POSITIONS)).T.float()
        found |= {
            f"{name} at {span}": summed(losses, rows)
            for span, rows in zip(_POSITIONS, inside, strict=True)
        }
    if name == "kl":
        same = predicted.argmax(-1) == original.argmax(-1)
        found["agreement"] = summed(same.reshape(len(same), -1).all(1).cpu())
    return found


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
