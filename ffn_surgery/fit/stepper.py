"""Adam with one scale for each unit, and with each unit's inputs centred on where it fires."""

import torch
from torch import Tensor, nn

from ffn_surgery.fit.problem import Rows
from ffn_surgery.modeling_swiglu import GATES, SwiGLU

# Each rate is relative to the scale of what it moves, so one set serves every model.
_GATE_RATE, _UP_RATE, _DOWN_RATE, _BIAS_RATE = 0.01, 0.005, 0.035, 0.002
_MOMENTUM, _MEMORY = 0.9, 0.99
_LARGEST_USUAL = 20
# Up only rescales a unit by a little, which does no harm where the data is silent.
_MOST_UP_DAMPING = 0.15


class _Moments:
    """`damping` is added to each mean square, as a share of their mean."""

    def __init__(self, like: Tensor, shared_axis: int | None, damping: float) -> None:
        self.axis, self.damping, self.steps = shared_axis, damping, 0
        self.mean = torch.zeros_like(like)
        self.square = self._square(self.mean)

    def _square(self, gradient: Tensor) -> Tensor:
        if self.axis is None:
            return gradient.square()
        return gradient.norm(dim=self.axis, keepdim=True).square() / gradient.shape[self.axis]

    def update(self, gradient: Tensor, rate: float) -> Tensor:
        self.steps += 1
        self.mean.lerp_(gradient, 1 - _MOMENTUM)
        self.square.lerp_(self._square(gradient), 1 - _MEMORY)
        rate *= (1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        # One huge unit must not hold all the others still.
        usual = self.square.clamp(max=_LARGEST_USUAL * self.square.median()).mean()
        damped = self.square + self.damping * usual + 1e-30
        return self.mean * (rate * damped.rsqrt())


class _LinearStepper:
    """Steps `W (x - centres) + b`, so that a change of W does not also shift the output."""

    def __init__(
        self,
        linear: nn.Linear,
        centres: Tensor,
        rates: tuple[float, float],
        shared_axis: int,
        damping: float,
    ) -> None:
        self.linear, self.centres, self.rates = linear, centres, rates
        self.of_weight = _Moments(linear.weight, shared_axis, damping)
        self.of_bias = _Moments(linear.weight[:, 0], None, damping)

    def step(self, factor: float) -> None:
        weight, bias = self.linear.weight, self.linear.bias
        gradient, bias_gradient = weight.grad, None if bias is None else bias.grad
        assert gradient is not None
        if bias_gradient is not None:
            gradient.addcmul_(bias_gradient[:, None], self.centres, value=-1)
        update = self.of_weight.update(gradient, factor * self.rates[0])
        weight.sub_(update)
        if bias_gradient is not None:
            bias.sub_(self.of_bias.update(bias_gradient, factor * self.rates[1]))
            bias.add_(update.mul_(self.centres).sum(1))


class Stepper:
    """For a block in its Coordinates. `damping` slows the units that seldom get a gradient."""

    def __init__(self, block: SwiGLU, sample: Rows, damping: float) -> None:
        gate, up, down = block.gated.gate_proj, block.gated.up_proj, block.down_proj
        z, carried = gate(sample.inputs).requires_grad_(), up(sample.inputs).requires_grad_()
        with torch.enable_grad():
            hidden = GATES[block.gated.gate](z) * carried
            slopes = torch.autograd.grad(hidden.sum(), (z, carried))

        def centres(slope: Tensor) -> Tensor:
            weights = slope.square_().mul_(sample.weights[:, None])
            return weights.T @ sample.inputs / weights.sum(0).clamp(min=1e-20)[:, None]

        gate_size, per_feature = float(z.std(0).mean()), gate.in_features**-0.5
        gate_rates = _GATE_RATE * gate_size * per_feature, _BIAS_RATE * gate_size
        up_rates = _UP_RATE * per_feature, _BIAS_RATE
        down_rate = _DOWN_RATE * float(down.weight.square().mean().sqrt())
        self.block = block
        self.steppers = (
            _LinearStepper(gate, centres(slopes[0]), gate_rates, 1, damping),
            _LinearStepper(up, centres(slopes[1]), up_rates, 1, min(damping, _MOST_UP_DAMPING)),
            _LinearStepper(down, sample.mean(hidden), (down_rate, down_rate / 3), 0, damping),
        )

    def step(self, factor: float) -> None:
        for stepper in self.steppers:
            stepper.step(factor)
        self.block.zero_grad()
