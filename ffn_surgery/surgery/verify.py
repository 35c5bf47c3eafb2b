"""Checks that an MLP is what the trace took it for, and that a graft does what it should."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError
from ffn_surgery.fit.problem import MLP
from ffn_surgery.surgery.linears import bias_of, weight_of
from ffn_surgery.surgery.site import Site

REPORT_IT = "This architecture is not supported. Please report it, with the model's name."


def mlp_at(model: PreTrainedModel, site: Site) -> MLP:
    first, activation, second = map(
        model.base_model.get_submodule, (site.first, site.activation, site.second)
    )
    return MLP(weight_of(first), bias_of(first), activation, weight_of(second), bias_of(second))


def observe(
    model: PreTrainedModel, inputs: Mapping[str, Any], paths: Sequence[str]
) -> dict[str, tuple[Tensor, Tensor]]:
    """The input and output of each of these modules in one forward pass, as (rows, features)."""
    seen = {}

    def record(path: str, module: object, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[path] = args[0].flatten(0, -2).clone(), output.flatten(0, -2).clone()

    with ExitStack() as stack, torch.no_grad():
        for path in paths:
            module = model.base_model.get_submodule(path)
            stack.enter_context(module.register_forward_hook(partial(record, path)))
        model(**inputs)
    return seen


def agree(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Equal to within rounding. A NaN agrees with nothing."""
    return actual.shape == expected.shape and bool(
        (actual - expected).norm() <= tolerance * expected.norm()
    )


@torch.no_grad()
def check_mlps(model: PreTrainedModel, inputs: Mapping[str, Any], sites: Sequence[Site]) -> None:
    """Each site computes `second(activation(first(x)))` from the weights that the fit will read."""
    seen = observe(model, inputs, [path for site in sites for path in (site.first, site.second)])
    for site in sites:
        if not agree(mlp_at(model, site)(seen[site.first][0]), seen[site.second][1]):
            raise SurgeryError(f"{site.first} does not compute a plain MLP.", REPORT_IT)


def check_grafts(model: PreTrainedModel, inputs: Mapping[str, Any], sites: Sequence[Site]) -> None:
    """Each second linear is fed `silu(gate) * up`, with no trace of the old activation."""
    parts = [(f"{s.first}.gate_proj", f"{s.first}.up_proj", s.second) for s in sites]
    seen = observe(model, inputs, [path for paths in parts for path in paths])
    for gate, up, down in parts:
        if not agree(seen[down][0], functional.silu(seen[gate][1]) * seen[up][1]):
            raise SurgeryError(f"After the graft, {down} is not fed silu(gate) * up.", REPORT_IT)
