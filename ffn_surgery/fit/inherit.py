"""Step 1: write each of the MLP's units as a gated unit, at the full width."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.fit.problem import MLP, Rows
from ffn_surgery.fit.solve import ridge_for
from ffn_surgery.modeling_swiglu import GatedProjection

_GELU_SLOPE = 1.702
_RELU_SHARPNESS = 12.0


def inherit(mlp: MLP, rows: Rows) -> GatedProjection:
    """Units that approximate `activation(z)`, so the MLP's second matrix still applies to them.

    `silu(βz) / β` is SiLU at β = 1, near GELU at 1.702 and near ReLU for large β. Multiplied by
    z, it is near squared ReLU. The form is chosen by its error, so no activation is known by name.
    """
    z = mlp.preactivation(rows.inputs)
    wanted = mlp.activation(z.clone())
    spread = z.std(0)
    ones = torch.ones_like(spread)
    # The floor keeps the slope of a dead or constant unit finite.
    sharp = _RELU_SHARPNESS / spread.clamp(min=max(0.05 * float(spread.mean()), 1e-3))

    def error(form: tuple[Tensor, bool]) -> float:
        slope, squared = form
        units = functional.silu(slope * z) / slope * (z if squared else 1)
        return float(rows.mean((units - wanted).square()).sum())

    slope, squared = min(product((ones, _GELU_SLOPE * ones, sharp), (False, True)), key=error)

    weight, bias = mlp.first, mlp.first_bias
    if squared:
        up_weight, up_bias = weight, bias
    elif bias is not None:
        up_weight, up_bias = torch.zeros_like(weight), ones
    else:
        up_weight, up_bias = _constant_direction(rows).expand_as(weight), None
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
