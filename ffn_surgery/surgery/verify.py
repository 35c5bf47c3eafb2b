"""Checks that an MLP is what the trace took it for, and that a graft does what it should."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.errors import REPORT_IT, SurgeryError
from ffn_surgery.fit.problem import MLP
from ffn_surgery.modeling_swiglu import GATES, gated_slot, module_at
from ffn_surgery.models.linears import bias_of, weight_of
from ffn_surgery.models.patching import replaced_forward
from ffn_surgery.runtime.forward import float_outputs, run, unmasked
from ffn_surgery.surgery.site import Site


def mlp_at(model: PreTrainedModel, site: Site) -> MLP:
    first, slot, second = (module_at(model, p) for p in (site.first, site.activation, site.second))

    def after_first(z: Tensor) -> Tensor:
        with replaced_forward(first, lambda x: x):
            return slot(z)

    activation = slot if gated_slot(site.spec()) == site.first else after_first
    inward, outward = (weight_of(linear).to(model.device) for linear in (first, second))
    return MLP(inward, bias_of(first), activation, outward, bias_of(second))


def as_rows(tensor: Tensor) -> Tensor:
    """A copy, because later steps may work in place."""
    return tensor.reshape(-1, tensor.shape[-1]).clone()


def observe(
    model: PreTrainedModel,
    inputs: Mapping[str, Any],
    paths: Sequence[str],
    seed: int = 0,
    kept: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> dict[str, tuple[Tensor, Tensor]]:
    """The input and output of each of these modules in one forward pass, as (rows, features)."""
    seen = {}

    def record(path: str, module: object, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[path] = kept(as_rows(args[0])), kept(as_rows(output))

    with ExitStack() as stack, torch.no_grad():
        for path in paths:
            module = module_at(model, path)
            stack.enter_context(module.register_forward_hook(partial(record, path)))
        run(model, inputs, seed)
    return seen


def agree(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Equal to within rounding. A NaN agrees with nothing."""
    return actual.shape == expected.shape and bool(
        (actual - expected).norm() <= tolerance * expected.norm()
    )


@torch.no_grad()
def probe_outputs(model: PreTrainedModel, inputs: Mapping[str, Any]) -> list[Tensor]:
    return float_outputs(run(model, inputs))


def outputs_agree(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Entries that are masks, such as the logits of padding, are left out."""
    return len(actual) == len(expected) and all(
        new.shape == old.shape and agree(unmasked(new, old), unmasked(old, old), tolerance)
        for new, old in zip(actual, expected, strict=True)
    )


@torch.no_grad()
def check_mlps(model: PreTrainedModel, inputs: Mapping[str, Any], sites: Sequence[Site]) -> None:
    """Each site computes `second(activation(first(x)))` from the weights that the fit will read."""
    seen = observe(model, inputs, [path for site in sites for path in (site.first, site.second)])
    for site in sites:
        # Routing decides which experts run, and their siblings vouch for the rest.
        if site.routed and site.first not in seen:
            continue
        if site.first not in seen or not agree(
            mlp_at(model, site)(seen[site.first][0]), seen[site.second][1]
        ):
            raise SurgeryError(f"{site.first} does not compute a plain MLP.", REPORT_IT)


def check_grafts(model: PreTrainedModel, inputs: Mapping[str, Any], sites: Sequence[Site]) -> None:
    """Each second linear is fed `silu(gate) * up`, with no trace of the old activation."""
    slots = {site: gated_slot(site.spec()) for site in sites}
    parts = {s: (f"{slot}.gate_proj", f"{slot}.up_proj", s.second) for s, slot in slots.items()}
    seen = observe(model, inputs, [path for paths in parts.values() for path in paths])
    for site, (gate, up, down) in parts.items():
        if site.routed and down not in seen:
            continue
        if down not in seen or not agree(
            seen[down][0], GATES[site.gate](seen[gate][1]) * seen[up][1]
        ):
            raise SurgeryError(f"After the graft, {down} is not fed the gated product.", REPORT_IT)
