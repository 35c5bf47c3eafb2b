"""Axes that suit gradient steps: inputs centred and whitened, outputs in the Fisher metric."""

import copy

import torch
from torch import Tensor

from ffn_surgery.fit.problem import Rows
from ffn_surgery.modeling_swiglu import SwiGLU


class Coordinates:
    def __init__(self, block: SwiGLU, sample: Rows, root: Tensor) -> None:
        self.root = root
        self.centre = sample.mean(sample.inputs) * (block.gated.gate_proj.bias is not None)
        centred = (sample.inputs - self.centre).double()
        values, vectors = torch.linalg.eigh(centred.T @ centred / len(centred))
        values = values.clamp(min=0) + max(0.01 * values.median(), 1e-5 * values.mean(), 1e-20)
        stretch = values**-0.5
        self.basis, self.inverse = (vectors * stretch).float(), (vectors / stretch).T.float()
        up_size = sample.mean(block.gated.up_proj(sample.inputs).square()).sqrt()
        self.up_size = torch.where(up_size > 1e-6, up_size, 1.0)

    def rows(self, rows: Rows) -> Rows:
        inputs = (rows.inputs - self.centre) @ self.basis
        return Rows(inputs, rows.targets @ self.root, rows.weights)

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
