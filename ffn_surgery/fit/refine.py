"""Step 4: refine all three matrices with Adam. Only here does the up projection come alive."""

import copy
import math

import torch
from torch import Tensor

from ffn_surgery.fit.problem import CHUNK_ROWS, Rows, relative_error
from ffn_surgery.modeling_swiglu import SwiGLU
from ffn_surgery.progress import Advance
from ffn_surgery.schedule import evenly_spaced, rate_factor

_BATCH_ROWS = 512
_LEAST_STEPS = 5
_VALIDATIONS = 6
_HALVINGS = 3

# Each rate is relative to the scale of what it moves, so one set serves every model.
_GATE_RATE, _UP_RATE, _DOWN_RATE, _BIAS_RATE = 0.006, 0.003, 0.02, 0.002


@torch.no_grad()
def refine(
    start: SwiGLU,
    train: Rows,
    validation: Rows,
    root: Tensor,
    epochs: float,
    generator: torch.Generator,
    advance: Advance,
) -> SwiGLU:
    """The block with the lowest validation error, which may be `start`."""
    sample = train.sample(2 * CHUNK_ROWS, generator)
    coordinates = _Coordinates(start, sample, root)
    block = coordinates.enter(start)
    optimizer = _optimizer(block, coordinates.inputs(sample.inputs))
    steps = max(_LEAST_STEPS, math.ceil(epochs * len(train) / _BATCH_ROWS))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, steps))

    best, least = start, relative_error(start, validation, root)
    validations = evenly_spaced(_VALIDATIONS, steps)
    batches: list[Tensor] = []
    for step in range(steps):
        if not batches:
            order = torch.randperm(len(train), generator=generator).to(root.device)
            batches = list(order.tensor_split(math.ceil(len(train) / _BATCH_ROWS)))
        rows = train[batches.pop()]
        with torch.enable_grad():
            error = block(coordinates.inputs(rows.inputs)) - rows.targets @ root
            rows.mean(error.square()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in validations:
            candidate = coordinates.leave(block)
            # A NaN compares false, so a run that diverges can never be chosen.
            if (error_now := relative_error(candidate, validation, root)) < least:
                best, least = candidate, error_now
        advance(1 / steps)
    # With few rows, the steps may overshoot. A part of the way is then still a gain.
    for _ in range(_HALVINGS if best is start else 0):
        for weight, origin in zip(
            block.parameters(), coordinates.enter(start).parameters(), strict=True
        ):
            weight.lerp_(origin, 0.5)
        if relative_error(candidate := coordinates.leave(block), validation, root) < least:
            return candidate
    return best


class _Coordinates:
    """Axes that suit Adam: inputs centred and half whitened, outputs in the Fisher metric."""

    def __init__(self, block: SwiGLU, sample: Rows, root: Tensor) -> None:
        self.root = root
        self.centre = sample.mean(sample.inputs) * (block.gated.gate_proj.bias is not None)
        centred = (sample.inputs - self.centre).double()
        values, vectors = torch.linalg.eigh(centred.T @ centred / len(centred))
        values = values.clamp(min=0) + max(0.01 * values.median(), 1e-5 * values.mean(), 1e-20)
        stretch = values**-0.25
        stretch /= (values * stretch**2).mean().sqrt()
        self.basis, self.inverse = (vectors * stretch).float(), (vectors / stretch).T.float()
        up_size = sample.mean(block.gated.up_proj(sample.inputs).square()).sqrt()
        self.up_size = torch.where(up_size > 1e-6, up_size, 1.0)

    def inputs(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.basis

    def enter(self, block: SwiGLU) -> SwiGLU:
        """The same function in these axes, with each up unit scaled to a size of 1 for good."""
        block = copy.deepcopy(block)
        up, down = block.gated.up_proj, block.down_proj
        up.weight.div_(self.up_size[:, None])
        down.weight.mul_(self.up_size)
        if up.bias is not None:
            up.bias.div_(self.up_size)
        _change_axes(block, self.inverse.T, self.centre, self.root.T)
        return block.requires_grad_(True)

    def leave(self, block: SwiGLU) -> SwiGLU:
        block = copy.deepcopy(block).requires_grad_(False)
        _change_axes(block, self.basis.T, -self.centre @ self.basis, torch.linalg.inv(self.root.T))
        return block


def _change_axes(block: SwiGLU, inward: Tensor, origin: Tensor, outward: Tensor) -> None:
    """Make `block` compute `outward @ f(inward @ x + origin)`, where it computed `f(x)`."""
    for linear in (block.gated.gate_proj, block.gated.up_proj):
        if linear.bias is not None:
            linear.bias.add_(linear.weight @ origin)
        linear.weight.copy_(linear.weight @ inward)
    for tensor in block.down_proj.parameters():
        tensor.copy_(outward @ tensor)


def _optimizer(block: SwiGLU, inputs: Tensor) -> torch.optim.Adam:
    gate, up, down = block.gated.gate_proj, block.gated.up_proj, block.down_proj
    gate_size, per_feature = float(gate(inputs).std(0).mean()), inputs.shape[1] ** -0.5
    down_rate = _DOWN_RATE * float(down.weight.square().mean().sqrt())
    rates = [
        (gate.weight, _GATE_RATE * gate_size * per_feature),
        (gate.bias, _BIAS_RATE * gate_size),
        (up.weight, _UP_RATE * per_feature),
        (up.bias, _BIAS_RATE),
        (down.weight, down_rate),
        (down.bias, down_rate / 3),
    ]
    groups = [{"params": [weight], "lr": rate} for weight, rate in rates if weight is not None]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)
