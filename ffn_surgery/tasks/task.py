"""What `convert` and `recover` need to know about a kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ffn_surgery.config import DataOptions, FitOptions
from ffn_surgery.errors import SurgeryError
from ffn_surgery.progress import log
from ffn_surgery.team import Team


@dataclass(frozen=True)
class Batch:
    """The arguments of one forward pass, and which of its (rows, positions) are real."""

    inputs: dict[str, Any]
    mask: Tensor

    @property
    def tokens(self) -> int:
        return int(self.mask.sum())

    def to(self, device: torch.device) -> "Batch":
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device), self.inputs)
        return Batch(inputs, self.mask.to(device))

    def unmasked(self, activations: Tensor) -> Tensor:
        """(tokens, features), from (rows, positions, features) or that with the rows joined."""
        if activations.shape[:-1] not in (self.mask.shape, (self.mask.numel(),)):
            raise SurgeryError(
                f"Activations of shape {tuple(activations.shape)} do not line up with a batch of "
                f"shape {tuple(self.mask.shape)}.",
                "This architecture is not supported: an MLP must see each token once, in order.",
            )
        rows = activations.flatten(0, -2)
        return rows if self.mask.all() else rows[self.mask.flatten()]


def take_tokens(batches: Sequence[Batch], tokens: int) -> list[Batch]:
    """The fewest leading batches that hold this many tokens."""
    taken: list[Batch] = []
    for batch in batches:
        if tokens <= 0:
            break
        taken.append(batch)
        tokens -= batch.tokens
    return taken


def count_tokens(batches: Sequence[Batch]) -> int:
    return sum(batch.tokens for batch in batches)


@dataclass(frozen=True)
class Corpus:
    """Batches to fit on, and batches that no fit ever sees."""

    train: list[Batch]
    held_out: list[Batch]
    source: str


@dataclass(frozen=True)
class Demand:
    """What a command wants of its data. Each `purpose` draws a different sample."""

    purpose: str
    least_tokens: int
    held_out_tokens: int

    @classmethod
    def of(cls, options: FitOptions, purpose: str, least_tokens: int) -> "Demand":
        """A budget that the user chose is honoured, even below what data must otherwise give."""
        if options.tokens < least_tokens:
            log(f"{options.tokens:,} tokens are too few for a good fit; this is only a trial run.")
        return cls(purpose, min(least_tokens, options.tokens // 2), options.held_out_tokens)


class Task(Protocol):
    def check(self, model: Any, options: DataOptions) -> None:
        """Refuse a model that does not behave as its kind must, or cannot run these batches."""

    def read(self, options: DataOptions, demand: Demand) -> Corpus:
        """Batches from `options.data`."""

    def sample(self, model: Any, options: DataOptions, demand: Demand, team: Team) -> Corpus:
        """Batches that the model writes itself."""

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        """One row of outputs for each unmasked position."""

    def distillation_loss(self, predicted: Tensor, original: Tensor) -> Tensor:
        """Summed over the rows."""

    def sampled_loss(self, predicted: Tensor, generator: torch.Generator) -> Tensor:
        """The loss for labels drawn from the prediction itself, as the Fisher metric needs."""

    def tally(self, batch: Batch, predicted: Tensor, original: Tensor) -> Tensor:
        """A vector of sums, which may be added across batches and processes."""

    def summarise(self, tally: Tensor) -> dict[str, float]:
        """The metrics. `kl` is the mean of the distillation loss."""
