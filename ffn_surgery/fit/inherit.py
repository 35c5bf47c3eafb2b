"""Step 1: write each of the MLP's units as a gated unit, at the full width."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ffn_surgery.fit.problem import MLP, Rows
from ffn_surgery.fit.solve import ridge_for
from ffn_surgery.modeling_swiglu import GATES, GatedProjection
from ffn_surgery.recipe import RECIPE

_GELU_SLOPE = 1.702
_UNITS_TO_CHOOSE_BY = 256


class _Form(NamedTuple):
    """The unit `gate(slope * z) / slope * (constant + linear * z)`."""

    slope: Tensor
    constant: Tensor
    linear: Tensor


def inherit(mlp: MLP, rows: Rows, gate: str = "swiglu") -> GatedProjection:
    """Units that approximate `activation(z)`, so the MLP's second matrix still applies to them.

    `silu(βz) / β` is SiLU at β = 1, near GELU at 1.702 and near ReLU for large β. Up is then 1,
    or else a multiple of z: that gives squared ReLU, suits a sigmoid gate, and serves where nothing
    can stand in for a missing bias. Failing those it is both. The form is chosen by its error, so
    no activation is known by name.
    """
    weight, bias = mlp.first, mlp.first_bias
    direction = _constant_direction(rows) if bias is None else torch.zeros_like(weight[0])
    nearly_one = (rows.inputs @ direction + (bias is not None))[:, None]
    z = mlp.preactivation(rows.inputs)
    spread = z.std(0)
    ones = torch.ones_like(spread)
    # The floor keeps the slope of a dead or constant unit finite.
    sharp = RECIPE.relu_sharpness / spread.clamp(min=max(0.05 * float(spread.mean()), 1e-3))
    # Every other row is centred, so that a unit which is silent here is right when it fires.
    z[::2] -= z.mean(0)
    wanted = mlp.activation(z.clone())

    def forms(slope: Tensor, units: slice) -> Iterator[_Form]:
        slope, target = slope[units], wanted[:, units]
        gated = GATES[gate](slope * z[:, units]) / slope
        terms = gated * nearly_one, gated * z[:, units]
        (aa, ab, ay), (_, bb, by) = ([rows.mean(a * b) for b in (*terms, target)] for a in terms)
        aa, bb = aa * 1.0001 + 1e-15, bb * 1.0001 + 1e-15
        yield _Form(slope, ones[units], 0 * slope)
        yield _Form(slope, 0 * slope, by / bb)
        determinant = aa * bb - ab * ab
        yield _Form(slope, (ay * bb - by * ab) / determinant, (by * aa - ay * ab) / determinant)

    some = slice(None, None, max(1, len(weight) // _UNITS_TO_CHOOSE_BY))
    margin = RECIPE.form_margin * float(rows.mean(wanted[:, some].square()).sum())

    def error(form: _Form) -> float:
        gated = GATES[gate](form.slope * z[:, some]) / form.slope
        units = gated * (form.constant * nearly_one + form.linear * z[:, some])
        return float(rows.mean((units - wanted[:, some]).square()).sum())

    candidates = (
        (error(form) + margin * (kind == 2), kind, slope)
        for slope in (ones, _GELU_SLOPE * ones, sharp)
        for kind, form in enumerate(forms(slope, some))
    )
    _, kind, slope = min(candidates, key=lambda candidate: candidate[0])
    _, constant, linear = list(forms(slope, slice(None)))[kind]
    state = {
        "gate_proj.weight": weight * slope[:, None],
        "up_proj.weight": (constant.outer(direction) + weight * linear[:, None]) / slope[:, None],
    }
    if bias is not None:
        state |= {
            "gate_proj.bias": bias * slope,
            "up_proj.bias": (constant + bias * linear) / slope,
        }
    gated = GatedProjection(weight.shape[1], len(weight), bias is not None, gate, device="meta")
    gated.load_state_dict({key: value.contiguous() for key, value in state.items()}, assign=True)
    return gated.requires_grad_(False)


def _constant_direction(rows: Rows) -> Tensor:
    """The u with u·x closest to 1: it stands in for a bias."""
    x, weights = rows.inputs.double(), rows.weights.double()
    gram = (x.T * weights) @ x
    gram.diagonal().add_(ridge_for(gram, 1e-6))
    return torch.linalg.solve(gram, weights @ x).float()
