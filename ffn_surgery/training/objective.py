"""The loss of recovery: distance from the original, its layers' outputs, and the data's labels."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ffn_surgery.config import RecoverOptions
from ffn_surgery.data.batch import Batch, count_tokens
from ffn_surgery.evaluation.compare import LABEL_LOSS
from ffn_surgery.evaluation.head import Head, Logits
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report.schema import Metrics
from ffn_surgery.runtime.forward import tensors_in
from ffn_surgery.tasks.task import Task
from ffn_surgery.training.replica import Replica
from ffn_surgery.training.vocabulary import VocabularyLoss


class Weights(NamedTuple):
    """Of the three terms of the loss."""

    distance: float
    labels: float
    hidden: float

    @classmethod
    def of(cls, options: RecoverOptions, matches_layers: bool) -> "Weights":
        distance = 1 - options.label_weight
        hidden = options.hidden_weight + matches_layers * distance * RECIPE.layer_weight
        return cls(distance, options.label_weight, hidden)


@dataclass(frozen=True)
class Objective:
    """With a `head`, the vocabulary is scored a slice at a time, by `vocabulary`."""

    task: Task
    teacher: Replica
    layers: Sequence[nn.Module]
    weights: Weights
    head: Head | None
    vocabulary: VocabularyLoss

    def held_out(self, metrics: Metrics) -> float:
        """What the best weights are chosen by. Matching the layers is only a means."""
        on_labels = self.weights.labels and self.weights.labels * metrics[LABEL_LOSS]
        return self.weights.distance * metrics[self.task.loss.name] + on_labels

    def reducible_share(self, metrics: Metrics) -> float:
        """How much of that loss training could hope to remove."""
        doubt = (1 - RECIPE.reducible_label_share) * self.weights.labels * metrics[LABEL_LOSS]
        return 1 - doubt / self.held_out(metrics) if doubt else 1.0

    def per_unit(self, step: Sequence[Batch]) -> Weights:
        """The weights of one prediction, label and token, so that each term is the step's mean."""
        counts = (
            sum(batch.predictions for batch in step),
            count_labels(self.task, step) if self.weights.labels else 0,
            count_tokens(step),
        )
        return Weights(*(w / max(1, n) for w, n in zip(self.weights, counts, strict=True)))

    def loss(self, model: Any, batch: Batch, unit: Weights) -> Tensor:
        """This batch's part of its step's loss."""
        matches, batch = bool(self.weights.hidden), replace(batch, load=cache(batch.load))
        with _outputs_of(self.teacher.layers if matches else ()) as wanted_outputs:
            wanted = None
            if self.weights.distance or matches:
                wanted = self.teacher.use(lambda original: self._predict(original, batch))
        with _outputs_of(self.layers if matches else ()) as outputs:
            predicted = self._predict(model, batch)

        if self.head:
            loss = self.vocabulary(predicted, wanted, batch.wanted_tokens, *unit[:2], batch.seed)
        else:
            loss = torch.zeros(())
            if self.weights.distance:
                distance = self.task.loss.between(predicted, wanted).mean()
                loss = loss + unit.distance * batch.predictions * distance
            if self.weights.labels and (labels := self.task.labels(batch)):
                loss = loss + unit.labels * labels.loss(predicted)
        if matches:
            errors = [_error(*pair, batch) for pair in zip(outputs, wanted_outputs, strict=True)]
            loss = loss + unit.hidden * batch.tokens * torch.stack(errors).mean()
        return loss

    def rounding_error(self, batch: Batch, rough: AbstractContextManager[Any]) -> float:
        """How far that moves the original's last layer, as matching the layers measures it."""

        def last_output() -> list[Tensor]:
            with _outputs_of(self.teacher.layers) as outputs:
                self.teacher.use(lambda original: self._predict(original, batch))
            return outputs[-1:]

        exact = last_output()
        with rough:
            return sum(
                float(_error(*pair, batch)) for pair in zip(last_output(), exact, strict=True)
            )

    def _predict(self, model: Any, batch: Batch) -> Logits | Any:
        return self.head.logits(model, batch) if self.head else self.task.predict(model, batch)


def count_labels(task: Task, batches: Sequence[Batch]) -> int:
    return sum(labels.size for batch in batches if (labels := task.labels(batch)))


@contextmanager
def _outputs_of(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []

    def note(layer: nn.Module, args: Any, output: Any) -> None:
        # A copy, because the next layer may work in place.
        outputs.append(tensors_in(output)[0].to(torch.float32, copy=True))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(note))
        yield outputs


def _error(output: Tensor, wanted: Tensor, batch: Batch) -> Tensor:
    """Relative to each position's own size, since a few positions are huge."""
    errors = (output - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)
    if batch.padded and batch.mask is not None and errors.shape == batch.mask.shape:
        errors = batch.at_mask(errors[..., None])
    return errors.mean()
