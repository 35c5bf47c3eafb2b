"""The problem that one fit solves: an MLP, rows of data, and a measure of error."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.runtime.offload import IN_MEMORY, Offload

CHUNK_ROWS = 4096


@dataclass(frozen=True)
class MLP:
    """`second(activation(first(x)))`, with first (hidden, d) and second (d, hidden)."""

    first: Tensor
    first_bias: Tensor | None
    activation: Callable[[Tensor], Tensor]
    second: Tensor
    second_bias: Tensor | None

    def preactivation(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.first, self.first_bias)

    def __call__(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.preactivation(x))
        return functional.linear(hidden, self.second, self.second_bias)


@dataclass(frozen=True)
class Rows:
    """Inputs (n, d), the outputs wanted for them (n, d), and how much each row counts (n,).

    All the rows of a fit stay on the CPU, perhaps in files. Only chunks go to the device.
    """

    inputs: Tensor
    targets: Tensor
    weights: Tensor
    offload: Offload = IN_MEMORY

    def joined(self, parts: Iterable["Rows"]) -> "Rows":
        """Kept where these rows are."""
        inputs, targets, weights = self.offload.joined(part.columns for part in parts)
        return Rows(inputs, targets, weights, self.offload)

    @property
    def columns(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.inputs, self.targets, self.weights

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return Rows(self.inputs[index], self.targets[index], self.weights[index], self.offload)

    def to(self, device: torch.device | None) -> "Rows":
        return Rows(self.inputs.to(device), self.targets.to(device), self.weights.to(device))

    def chunks(self, device: torch.device | None = None) -> Iterator["Rows"]:
        return (self[i : i + CHUNK_ROWS].to(device) for i in range(0, len(self), CHUNK_ROWS))

    def gathered(self, indices: Tensor) -> "Rows":
        """In memory."""
        inputs, targets, weights = (self.offload.gathered(each, indices) for each in self.columns)
        return Rows(inputs, targets, weights)

    def copied(self, indices: Tensor) -> "Rows":
        return self.joined(map(self.gathered, indices.split(CHUNK_ROWS)))

    def sample(self, count: int, generator: torch.Generator) -> "Rows":
        return self.copied(torch.randperm(len(self), generator=generator)[:count])

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of (n, k) values."""
        return self.weights @ values / self.weights.sum()


def metric_root(metric: Tensor, damping: float) -> Tensor:
    """An invertible R, so that |error @ R|² is the error in the (damped) metric."""
    identity = torch.eye(len(metric), dtype=torch.float64, device=metric.device)
    scale = metric.diagonal().mean()
    if not 0 < scale < torch.inf:
        return identity.float()
    values, vectors = torch.linalg.eigh(metric.double() / scale + damping * identity)
    return (vectors * values.sqrt()).float()


@torch.no_grad()
def relative_error(
    block: Callable[[Tensor], Tensor], rows: Rows, root: Tensor | None = None
) -> float:
    """The weighted squared error, as a share of the targets' variance."""

    def size(differences: Tensor, weights: Tensor) -> float:
        return float(
            weights @ (differences if root is None else differences @ root).square().sum(1)
        )

    centre = rows.mean(rows.targets)
    error = variance = 0.0
    for chunk in rows.chunks():
        error += size(block(chunk.inputs) - chunk.targets, chunk.weights)
        variance += size(chunk.targets - centre, chunk.weights)
    return error / variance if variance else error
