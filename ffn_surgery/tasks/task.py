"""What `convert`, `recover` and `evaluate` need to know about a kind of model."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import NO_TARGET, Batch, Example, Sample
from ffn_surgery.data.dataset import Dataset
from ffn_surgery.data.encoder import Encoder
from ffn_surgery.errors import SurgeryError
from ffn_surgery.models.load import Loader
from ffn_surgery.models.preprocessors import Preprocessors
from ffn_surgery.models.probe import Probe
from ffn_surgery.models.sentence import SentenceHead
from ffn_surgery.recipe import RECIPE, Regularization
from ffn_surgery.runtime.forward import continuation
from ffn_surgery.tasks.losses import CLASS_KL, TOKEN_KL, Labels, Loss, class_labels
from ffn_surgery.tasks.statistics import Statistic, Statistics, ratio
from ffn_surgery.tasks.words import plain_words

_DEFAULT_MAX_LENGTH = 2048
_LENGTH_KEYS = "max_position_embeddings", "max_seq_len", "max_target_positions"


@dataclass(frozen=True)
class Subject:
    """A checkpoint, as far as a task can see it. `heads` are the Auto classes that build it."""

    config: Any
    heads: frozenset[str]
    probe: Probe
    preprocessors: Preprocessors
    sentence_head: SentenceHead | None = None

    @classmethod
    def of(cls, loader: Loader) -> "Subject":
        head = loader.sentence_modules.head() if loader.sentence_modules else None
        autos = frozenset(loader.classes.autos)
        return cls(loader.config, autos, loader.probe, loader.preprocessors, head)


class Task(Encoder):
    name: ClassVar[str]
    loss: Loss
    # Every token is predicted, so every token matters about as much as any other.
    even: ClassVar[bool] = False
    # An answer is several predictions, and stays the same only if all of them do.
    answers_in_parts: ClassVar[bool] = False

    def __init__(self, subject: Subject, options: DataOptions) -> None:
        self.subject, self.config, self.options = subject, subject.config, options
        self.constants = subject.probe.constants

    @property
    def tokenizer(self) -> Any:
        return self.subject.preprocessors.tokenizer

    @property
    def reads_images(self) -> bool:
        return "pixel_values" in self.subject.probe.inputs

    @property
    def regularization(self) -> Regularization:
        if self.even:
            return RECIPE.open_ended
        return RECIPE.pictures if self.reads_images else RECIPE.one_job

    def breadth(self, given: float | None, usual: float) -> float:
        """The share of the tokens that probe what the data lacks."""
        return usual * self.regularization.breadth_scale if given is None else given

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch) -> Any:
        """What the loss compares: rows, in the order of the examples."""

    def labels(self, batch: Batch) -> Labels | None:
        """The batch's own labels, or None if this task cannot train on any."""
        return None

    def answers(self, model: nn.Module, batch: Batch, predicted: Any) -> Sequence[Any]:
        """What `score` and `contrast` need of each example."""
        return ()

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        """One model's own metrics. A label is None where the example has none."""
        return {}

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        """How the two models' answers differ."""
        return {}

    @abstractmethod
    def samples(self, given: Sequence[str], data: Dataset) -> list[Sample]:
        """The inputs whose outputs a report shows."""

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        """The model's output for each sample, in a few words. Empty if it has none to show."""
        return []

    def alone(self, example: Example) -> Batch:
        return Batch.of([example], self.constants)

    @cached_property
    def _vocabulary_size(self) -> int | None:
        """Cached, because `get_text_config` copies an encoder-decoder's whole config."""
        return getattr(self.config.get_text_config(encoder=True), "vocab_size", None)

    @cached_property
    def words(self) -> Tensor:
        return plain_words(self.tokenizer, self._vocabulary_size)

    def checked_ids(self, ids: Tensor) -> Tensor:
        if (size := self._vocabulary_size) and (ids >= size).any():
            raise SurgeryError(
                f"The tokenizer gives ids beyond the model's {size} embeddings.",
                "Save the model together with the tokenizer that it was trained with.",
            )
        return ids

    def max_length(self, config: Any, usual: int | None = None) -> int:
        """--max-length, or else the least of the model's limit, `usual` and a default."""
        limits = (getattr(config, key, None) for key in _LENGTH_KEYS)
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        given = self.options.max_length
        if given and limit and given > limit:
            raise SurgeryError(
                f"--max-length is {given}, but the model has {limit} positions.",
                f"Give {limit} or less, or leave it out.",
            )
        return given or min(filter(None, (limit, usual, _DEFAULT_MAX_LENGTH)))


class _ByPosition(Task):
    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.at_mask(batch.run(model).logits).float().log_softmax(-1)


class PositionClasses(_ByPosition):
    """A task whose answer is a class for each token or frame."""

    loss = CLASS_KL

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return predicted.argmax(-1).reshape(batch.examples, -1).tolist()


class TokenTask(_ByPosition):
    """A task whose predictions are distributions over a vocabulary."""

    loss = TOKEN_KL
    predicts_tokens = True
    # How many tokens a sample is continued by.
    sample_tokens: ClassVar[int] = 16

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        how = self.tokenizer, self.sample_tokens
        return [continuation(model, example.inputs, *how) for example in examples]

    def labels(self, batch: Batch) -> Labels:
        return class_labels(batch.wanted_tokens)

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        """The summed loss on each example's targets, and their number."""
        if batch.mask is None or batch.targets is None:
            return ()
        targets = batch.wanted_tokens
        losses = nn.functional.nll_loss(predicted, targets.to(predicted.device), reduction="none")
        return by_example(batch, torch.stack([losses.cpu(), targets != NO_TARGET], 1)).tolist()

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        loss = ratio([answer[:2] for answer in answers])
        return {"perplexity": Statistic(loss.rows, lambda rows: torch.e ** loss.reduce(rows))}


def by_example(batch: Batch, rows: Tensor) -> Tensor:
    """(examples, k): the sums of the (predictions, k) rows that belong to each example."""
    if batch.mask is None:
        owners = torch.arange(len(rows)) * batch.examples // len(rows)
    else:
        owners = batch.mask.nonzero()[:, 0]
    sums = torch.zeros(batch.examples, rows.shape[1], dtype=torch.float64)
    return sums.index_add(0, owners, rows.cpu().double())


def labelled(answers: Sequence[Any], labels: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [pair for pair in zip(answers, labels, strict=False) if pair[1] is not None]
