"""Distances between a model's predictions and the original's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.data.batch import NO_TARGET
from ffn_surgery.data.generated import draw
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.device import uploaded
from ffn_surgery.runtime.forward import unmasked


@dataclass(frozen=True)
class Loss:
    """`between(predicted, original)` gives one distance for each row.

    `probe(predicted, generator)` is a random scalar whose gradient has the distance's curvature
    as its covariance, which is what the Fisher metric needs.
    """

    name: str
    between: Callable[[Any, Any], Tensor]
    probe: Callable[[Any, torch.Generator], Tensor]


class Labels(NamedTuple):
    """How many labels a batch has, and `loss(predicted)`, the sum of the losses on them."""

    size: int
    loss: Callable[[Any], Tensor]


def class_labels(classes: Tensor) -> Labels:
    """One class for each row of log-probabilities, or NO_TARGET."""

    def loss(predicted: Tensor) -> Tensor:
        wanted = uploaded(classes.flatten(), predicted.device)
        return functional.nll_loss(predicted.flatten(0, -2), wanted, reduction="sum")

    return Labels(int((classes != NO_TARGET).sum()), loss)


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator).to(like)


def _kl(predicted: Tensor, original: Tensor) -> Tensor:
    """Log-probabilities, with the classes last."""
    terms = functional.kl_div(predicted, original, reduction="none", log_target=True)
    return terms.flatten(1).sum(1)


def _drawn_token(predicted: Tensor, generator: torch.Generator) -> Tensor:
    return functional.nll_loss(predicted, draw(predicted.detach(), generator), reduction="sum")


def _drawn_from_softened(predicted: Tensor, generator: torch.Generator) -> Tensor:
    return _drawn_token((predicted / RECIPE.fisher_temperature).log_softmax(-1), generator)


def _softened_classes(predicted: Tensor, generator: torch.Generator) -> Tensor:
    soft = (predicted / RECIPE.fisher_temperature).log_softmax(-1)
    return (soft * (soft.detach() / 2).exp() * _noise(soft, generator)).sum()


def _projection(predicted: Tensor, generator: torch.Generator) -> Tensor:
    return (predicted * _noise(predicted, generator)).sum()


def _half_square(predicted: Tensor, original: Tensor) -> Tensor:
    """For unit vectors this is 1 - cosine, and its gradient is exactly zero where they agree."""
    return (predicted - original).square().sum(-1) / 2


def _square(predicted: Tensor, original: Tensor) -> Tensor:
    return (predicted - original).square().mean(-1)


def _relative(predicted: list[Tensor], original: list[Tensor]) -> Tensor:
    """Tensors of (examples, values), which count equally. One of another shape is all error."""
    errors = []
    for new, old in zip(predicted, original, strict=False):
        wanted = unmasked(old, old)
        error = unmasked(new, old) - wanted if new.shape == old.shape else wanted
        errors.append(error.square().sum(1) / wanted.square().sum(1).clamp(min=1e-12))
    return torch.stack(errors).mean(0)


def _relative_projection(predicted: list[Tensor], generator: torch.Generator) -> Tensor:
    finite = (unmasked(tensor, tensor) for tensor in predicted)
    scaled = (each / each.detach().norm(dim=1, keepdim=True).clamp(min=1e-6) for each in finite)
    return torch.stack([_projection(each, generator) for each in scaled]).sum()


NEXT_TOKEN_KL = Loss("kl", _kl, _drawn_token)
TOKEN_KL = Loss("kl", _kl, _drawn_from_softened)
CLASS_KL = Loss("kl", _kl, _softened_classes)
COSINE = Loss("cosine_distance", _half_square, _projection)
SQUARED_ERROR = Loss("squared_error", _square, _projection)
RELATIVE_ERROR = Loss("relative_error", _relative, _relative_projection)
