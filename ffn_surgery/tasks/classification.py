"""Models that give one answer for a text, a pair, an image or a clip."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ffn_surgery.data.batch import NO_TARGET, Batch, Example
from ffn_surgery.data.labels import LabelColumn, Reading, number
from ffn_surgery.errors import SurgeryError
from ffn_surgery.tasks.inputs import PAIR_NAMES
from ffn_surgery.tasks.losses import CLASS_KL, SQUARED_ERROR, Labels, class_labels
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.statistics import (
    Statistic,
    Statistics,
    above_chance,
    kappa,
    mean,
    ratio,
    spearman,
    table,
    total,
)
from ffn_surgery.tasks.task import labelled


class _Whole(RowTask):
    pair_names = PAIR_NAMES
    hides_input = True

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        return [self.in_words(self.predict(model, self.alone(each))[0]) for each in examples]

    def in_words(self, scores: Tensor) -> str:
        return ", ".join(f"{score:.3f}" for score in scores)

    def batch_tokens(self) -> int:
        # A decoder's classification head takes one text at a time unless it has a padding token.
        pads = getattr(self.config.get_text_config(), "pad_token_id", None) is not None
        return super().batch_tokens() if pads or self.media else 1


class Classification(_Whole):
    name = "classification"
    loss = CLASS_KL
    gains_by_variety = has_classes = True

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits.float().log_softmax(-1)

    def in_words(self, scores: Tensor) -> str:
        top, names = scores.topk(2), self.config.id2label
        return "; ".join(
            f"{names[int(at)]} ({score.exp():.1%})" for score, at in zip(*top, strict=True)
        )

    def label(self, example: Example) -> Any:
        return self.reading.index(example.reference)

    def labels(self, batch: Batch) -> Labels:
        return class_labels(torch.tensor([NO_TARGET if c is None else c for c in batch.labels]))

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return predicted.argmax(-1).tolist()

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        if not (pairs := labelled(answers, labels)):
            return {}
        right = [answer == label for answer, label in pairs]
        return {
            "accuracy": mean(right),
            "correct": total(right),
            "f1": Statistic(table(pairs), _macro_f1),
            "kappa": kappa(pairs),
        }

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        return {"flipped": total([new != old for new, old in zip(answers, originals, strict=True)])}


def _macro_f1(pairs: np.ndarray) -> float:
    """scikit-learn's `f1_score(average="macro")`, fast enough to be resampled."""
    answers, labels = pairs.astype(int).T
    classes = pairs.astype(int).max() + 1
    right = np.bincount(labels[answers == labels], minlength=classes)
    claimed_or_true = np.bincount(answers, minlength=classes) + np.bincount(
        labels, minlength=classes
    )
    return float(np.mean(2 * right[claimed_or_true > 0] / claimed_or_true[claimed_or_true > 0]))


class MultiLabel(Classification):
    """Each class is its own yes or no."""

    name = "multi-label classification"

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = batch.run(model).logits.float()
        return functional.logsigmoid(torch.stack([-logits, logits], -1))

    def in_words(self, scores: Tensor) -> str:
        return super().in_words(scores[:, 1])

    def choose_reading(self, column: LabelColumn, stray_share: float) -> None:
        if column.flags == {self.config.num_labels}:
            self.reading = Reading("flags", {"0": 0, "1": 1}, multi_hot=True)
        elif None not in column.flags and max(lengths := [0, *filter(None, column.flags)]) > 2:
            raise SurgeryError(
                f"A label is a list of {max(lengths)} zeros and ones.",
                f"Give each row one flag for each of the {self.config.num_labels} classes.",
            )
        else:
            super().choose_reading(column, stray_share)

    def label(self, example: Example) -> Any:
        values = example.reference
        if not isinstance(values, list):
            raise SurgeryError(
                f"The label {values!r} is not a list.", "Give each row a list of its classes."
            )
        read = [*map(self.reading.index, values)]
        if self.reading.multi_hot:
            return {index for index, flag in enumerate(read) if flag}
        return {*read} - {None}

    def labels(self, batch: Batch) -> Labels:
        classes = range(self.config.num_labels)
        rows = [[NO_TARGET if has is None else c in has for c in classes] for has in batch.labels]
        return class_labels(torch.tensor(rows, dtype=torch.long))

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return [set(row.nonzero()[:, 0].tolist()) for row in predicted.argmax(-1)]

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        if not (pairs := labelled(answers, labels)):
            return {}
        # Whether each class was found, and is true, as if they were all one question.
        cells = [(len(a & b), len(a - b), len(b - a), self.config.num_labels) for a, b in pairs]
        return {
            "accuracy": mean([a == b for a, b in pairs]),
            "f1": micro_f1(pairs),
            "kappa": Statistic(table(cells), _pooled_kappa),
        }


def _pooled_kappa(cells: np.ndarray) -> float:
    both, found_only, true_only, count = cells.sum(0)
    found, true = both + found_only, both + true_only
    margins = np.array([[found, count - found], [true, count - true]]) / count
    return above_chance(1 - (found_only + true_only) / count, margins[0] @ margins[1])


def micro_f1(pairs: Sequence[tuple[set[Any], set[Any]]]) -> Statistic:
    return ratio([(2 * len(found & true), len(found) + len(true)) for found, true in pairs])


class Scoring(_Whole):
    """Rerankers and regression. The order of unlikely rows matters too, so it is not a KL."""

    name = "reranking or regression"
    loss = SQUARED_ERROR

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits.float().reshape(batch.examples, -1)

    def label(self, example: Example) -> Any:
        return number(example.reference)

    def labels(self, batch: Batch) -> Labels | None:
        if self.config.num_labels != 1:
            return None
        rows = [index for index, score in enumerate(batch.labels) if score is not None]
        scores = torch.tensor([batch.labels[index] for index in rows])
        return Labels(len(rows), lambda made: (made[rows, 0] - scores.to(made)).square().sum())

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return predicted[:, 0].tolist() if predicted.shape[1] == 1 else ()

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        pairs = labelled(answers, labels)
        return {"spearman": spearman(*zip(*pairs, strict=True))} if len(pairs) > 2 else {}

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        return {"rank_agreement": spearman(answers, originals)} if len(answers) > 2 else {}
