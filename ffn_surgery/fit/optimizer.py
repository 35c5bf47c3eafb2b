"""The optimizer of refinement, and the learning-rate schedule that recovery shares."""

import math
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.fit.problem import Rows
from ffn_surgery.modeling_swiglu import GATES, SwiGLU
from ffn_surgery.recipe import RECIPE


def rate_factor(step: float, steps: float) -> float:
    """A linear rise, then a linear fall to zero."""
    warmup = math.ceil(steps * RECIPE.warmup_share)
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))


class UnitAdam(torch.optim.Optimizer):
    """Adam with one scale for each unit of a block. `lr` is a factor on the recipe's rates.

    Each linear is stepped as `W (x - centres) + b`, centred on where each unit fires, so that a
    change of W does not shift it. `damping` slows the units that seldom get a gradient.
    """

    def __init__(self, block: SwiGLU, sample: Rows, damping: float, lr: float = 1.0) -> None:
        gate, up, down = block.gated.gate_proj, block.gated.up_proj, block.down_proj
        z, carried = gate(sample.inputs).requires_grad_(), up(sample.inputs).requires_grad_()
        with torch.enable_grad():
            hidden = GATES[block.gated.gate](z) * carried
            slopes = torch.autograd.grad(hidden.sum(), (z, carried))

        def centres(slope: Tensor) -> Tensor:
            weights = slope.square_().mul_(sample.weights[:, None])
            return weights.T @ sample.inputs / weights.sum(0).clamp(min=1e-20)[:, None]

        gate_size, per_feature = float(z.std(0).mean()), gate.in_features**-0.5
        gate_rates = RECIPE.gate_rate * gate_size * per_feature, RECIPE.bias_rate * gate_size
        up_rates = RECIPE.up_rate * per_feature, RECIPE.bias_rate
        down_rate = RECIPE.down_rate * float(down.weight.square().mean().sqrt())
        groups: list[dict[str, Any]] = [
            {"params": gate.parameters(), "centres": centres(slopes[0]), "rates": gate_rates},
            {"params": up.parameters(), "centres": centres(slopes[1]), "rates": up_rates}
            | {"damping": min(damping, RECIPE.most_up_damping)},
            {"params": down.parameters(), "centres": sample.mean(hidden), "shared_axis": 0}
            | {"rates": (down_rate, down_rate / 3)},
        ]
        super().__init__(groups, {"lr": lr, "damping": damping, "shared_axis": 1})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (weight, *biases), centres = group["params"], group["centres"]
            for bias in biases:
                weight.grad.addcmul_(bias.grad[:, None], centres, value=-1)
            weight.sub_(update := self._update(weight, group))
            for bias in biases:
                bias.sub_(self._update(bias, group)).add_(update.mul_(centres).sum(1))

    def _update(self, weight: Any, group: dict[str, Any]) -> Tensor:
        gradient, axis, is_bias = weight.grad, group["shared_axis"], weight.ndim == 1
        if is_bias:
            square = gradient.square()
        else:
            square = gradient.norm(dim=axis, keepdim=True).square() / gradient.shape[axis]
        if not (state := self.state[weight]):
            state |= {"step": 0, "mean": torch.zeros_like(weight), "square": 0 * square}
        (momentum, memory), state["step"] = RECIPE.betas, state["step"] + 1
        mean = state["mean"].lerp_(gradient, 1 - momentum)
        square = state["square"].lerp_(square, 1 - memory)
        rate = group["lr"] * group["rates"][is_bias]
        rate *= (1 - memory ** state["step"]) ** 0.5 / (1 - momentum ** state["step"])
        usual = square.clamp(max=RECIPE.largest_usual_square * square.median()).mean()
        return mean * (rate * (square + group["damping"] * usual + 1e-30).rsqrt())
