"""Step 1: write each of the MLP's units as a gated unit, at the full width."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.fit.problem import MLP, Rows
from ffn_surgery.fit.solve import ridge_for
from ffn_surgery.modeling_swiglu import GatedProjection

_GELU_SLOPE = 1.702
_RELU_SHARPNESS = 12.0


class _Form(NamedTuple):
    error: float
    slope: Tensor
    up_weight: Tensor
    up_bias: Tensor | None


def inherit(mlp: MLP, rows: Rows) -> GatedProjection:
    """Units that approximate `activation(z)`, so the MLP's second matrix still applies to them.

    `silu(βz) / β` is SiLU at β = 1, near GELU at 1.702 and near ReLU for large β. Up is then 1,
    or else a multiple of z: that gives squared ReLU, and serves where nothing can stand in for a
    missing bias. The form is chosen by its error, so no activation is known by name.
    """
    z = mlp.preactivation(rows.inputs)
    wanted = mlp.activation(z.clone())
    spread = z.std(0)
    ones = torch.ones_like(spread)
    # The floor keeps the slope of a dead or constant unit finite.
    sharp = _RELU_SHARPNESS / spread.clamp(min=max(0.05 * float(spread.mean()), 1e-3))

    weight, bias = mlp.first, mlp.first_bias
    constant: tuple[Tensor, Tensor | None]
    if bias is None:
        constant = _constant_direction(rows).expand_as(weight), None
    else:
        constant = torch.zeros_like(weight), ones
    nearly_one = functional.linear(rows.inputs, *constant)

    def forms() -> Iterator[_Form]:
        for slope in (ones, _GELU_SLOPE * ones, sharp):
            gate = functional.silu(slope * z) / slope
            yield _Form(error(gate * nearly_one), slope, *constant)
            squared = gate * z
            scale = rows.mean(squared * wanted) / rows.mean(squared.square()).clamp(min=1e-20)
            up = weight * scale[:, None], None if bias is None else bias * scale
            yield _Form(error(squared * scale), slope, *up)

    def error(units: Tensor) -> float:
        return float(rows.mean((units - wanted).square()).sum())

    _, slope, up_weight, up_bias = min(forms(), key=lambda form: form.error)
    state = {
        "gate_proj.weight": weight * slope[:, None],
        "up_proj.weight": up_weight / slope[:, None],
    }
    if bias is not None and up_bias is not None:
        state |= {"gate_proj.bias": bias * slope, "up_proj.bias": up_bias / slope}
    gated = GatedProjection(weight.shape[1], len(weight), bias is not None, device="meta")
    gated.load_state_dict({key: value.contiguous() for key, value in state.items()}, assign=True)
    return gated.requires_grad_(False)


def _constant_direction(rows: Rows) -> Tensor:
    """The u with u·x closest to 1: it stands in for a bias."""
    x, weights = rows.inputs.double(), rows.weights.double()
    gram = (x.T * weights) @ x
    gram.diagonal().add_(ridge_for(gram, 1e-6))
    return torch.linalg.solve(gram, weights @ x).float()
