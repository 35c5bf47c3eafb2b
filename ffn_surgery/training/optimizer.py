"""Adam on each process's own rows, and the defaults that follow from the model and the budget."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adam import adam

from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import World
from ffn_surgery.training.shards import local, squared_sizes


def default_rate(weights: Mapping[str, nn.Parameter], tokens: int, world: World) -> float:
    """Adam's steps ignore the weights' scale, which differs severalfold between model families."""
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    squares = squared_sizes(matrices, world).cpu() / torch.tensor([w.numel() for w in matrices])
    relative = RECIPE.relative_rate * math.sqrt(min(1.0, tokens / RECIPE.tokens_for_full_rate))
    # Rounded, so that the order of a sum does not show in it.
    return float(f"{relative * squares.median().sqrt():.3g}")


def default_accumulation(tokens: int, batch_tokens: int, processes: int) -> int:
    """A longer run takes larger steps, and more of them."""
    return max(1, round(RECIPE.step_tokens * math.sqrt(tokens) / (batch_tokens * processes)))


def clip_gradients(weights: Iterable[nn.Parameter], world: World) -> float:
    """Their norm before clipping. A weight that a step did not use gets zeros, in every layout."""
    gradients = []
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients.append(weight.grad)
    norm = float(squared_sizes(gradients, world).sum().sqrt())
    if norm > RECIPE.gradient_norm:
        own = [local(each) for each in gradients if local(each).numel()]
        torch._foreach_mul_(own, RECIPE.gradient_norm / norm)
    return norm


class ShardedAdam(torch.optim.Optimizer):
    """Its state exists from the start, so that a checkpoint can be read into it."""

    def __init__(self, weights: Iterable[nn.Parameter], lr: float = 0.0) -> None:
        super().__init__(weights, {"lr": lr, "step": 0})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {name: torch.zeros_like(weight) for name in ("means", "squares")}

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        own = [weight for weight in group["params"] if local(weight).numel()]
        rows = [[*map(local, (w, w.grad, *self.state[w].values()))] for w in own]
        weights, gradients, means, squares = map(list, zip(*rows, strict=True))
        counts = list(weights[0].new_full([len(weights)], group["step"]))
        adam(
            *(weights, gradients, means, squares, [], counts),
            fused=True,
            amsgrad=False,
            beta1=RECIPE.betas[0],
            beta2=RECIPE.betas[1],
            lr=group["lr"],
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        group["step"] += 1
