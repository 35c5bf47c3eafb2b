"""Adam on each process's own rows, and the defaults that follow from the model and the budget."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ffn_surgery.team import Team
from ffn_surgery.training.checkpoints import named
from ffn_surgery.training.shards import local, squared_sizes

_BETAS, _EPSILON, _GRADIENT_NORM = (0.9, 0.99), 1e-8, 1.0
# A shorter run than this has too few steps to average out the noise of the full rate.
_RELATIVE_RATE, _TOKENS_FOR_FULL_RATE = 2e-4, 500_000
# Tokens in a step, for each square root of the budget.
_STEP_TOKENS = 2.5


def default_rate(weights: Mapping[str, nn.Parameter], tokens: int, team: Team) -> float:
    """Adam's steps ignore the weights' scale, which differs severalfold between model families."""
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    squares = squared_sizes(matrices, team).cpu() / torch.tensor([w.numel() for w in matrices])
    relative = _RELATIVE_RATE * math.sqrt(min(1.0, tokens / _TOKENS_FOR_FULL_RATE))
    # Rounded, so that the order of a sum does not show in it.
    return float(f"{relative * squares.median().sqrt():.3g}")


def default_accumulation(tokens: int, batch_tokens: int, processes: int) -> int:
    """A longer run takes larger steps, and more of them."""
    return max(1, round(_STEP_TOKENS * math.sqrt(tokens) / (batch_tokens * processes)))


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], team: Team) -> None:
        self.weights, self._team = weights, team
        self._means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self._squares = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint must hold."""
        moments = named("means", self._means) | named("squares", self._squares)
        return named("weights", self.weights) | moments

    def _gradients(self) -> list[Tensor]:
        """A weight that a step did not use has zeros, in every layout."""
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def gradient_norm(self) -> float:
        return float(squared_sizes(self._gradients(), self._team).sum().sqrt())

    def forget_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def step(self, taken: int, rate: float, gradient_norm: float) -> None:
        """`taken` steps came before this one."""
        columns = (
            self.weights.values(),
            self._gradients(),
            self._means.values(),
            self._squares.values(),
        )
        rows = [[*map(local, row)] for row in zip(*columns, strict=True) if local(row[0]).numel()]
        weights, gradients, means, squares = map(list, zip(*rows, strict=True))
        if gradient_norm > _GRADIENT_NORM:
            torch._foreach_mul_(gradients, _GRADIENT_NORM / gradient_norm)
        counts = list(weights[0].new_full([len(weights)], taken))
        adam(
            *(weights, gradients, means, squares, [], counts),
            fused=True,
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=rate,
            weight_decay=0.0,
            eps=_EPSILON,
            maximize=False,
        )
        self.forget_gradients()
