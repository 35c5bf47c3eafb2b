"""Formats in which stock transformers can express the result, so no custom code is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.checkpoint import stablelm
from ffn_surgery.errors import SurgeryError
from ffn_surgery.precision import Dtypes, round_to
from ffn_surgery.surgery.patterns import LEFT_OUT
from ffn_surgery.surgery.site import CUSTOM, Plan, Site
from ffn_surgery.surgery.streaming import placed
from ffn_surgery.surgery.verify import outputs_agree, probe_outputs
from ffn_surgery.width import TOLERANCE

_T5_GATES = {"swiglu": ("silu", "silu"), "geglu": ("gelu", "gelu_new"), "reglu": ("relu", "relu")}
_LLAMA_NAMES = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True)
class _Format:
    """`settings` changes the config, given a site. `classes` renames the model's class."""

    model_types: tuple[str, ...]
    settings: Callable[[Any, Site], dict[str, Any]]
    names: tuple[str, str, str] = _LLAMA_NAMES
    classes: tuple[str, str] = ("", "")
    width: Callable[[Site], int] = lambda site: site.width
    gates: tuple[str, ...] = ("swiglu",)


_FORMATS = {
    "t5": _Format(
        ("t5",),
        lambda _, site: {
            "d_ff": site.width,
            "feed_forward_proj": f"gated-{_T5_GATES[site.gate][0]}",
            "dense_act_fn": _T5_GATES[site.gate][1],
            "is_gated_act": True,
        },
        names=("wi_0", "wi_1", "wo"),
        gates=tuple(_T5_GATES),
    ),
    "dinov2": _Format(
        ("dinov2", "dinov2_with_registers"),
        lambda _, site: {"use_swiglu_ffn": True},
        width=lambda site: (int(site.hidden * 2 / 3) + 7) // 8 * 8,
    ),
    "dinov3": _Format(
        ("dinov3_vit",),
        lambda _, site: {
            "intermediate_size": site.width,
            "use_gated_mlp": True,
            "hidden_act": "silu",
        },
    ),
    "llama": _Format(
        ("arcee",),
        lambda _, site: {"intermediate_size": site.width, "hidden_act": "silu"},
        classes=("Arcee", "Llama"),
    ),
    "stablelm": _Format(("gpt_neox",), stablelm.settings, classes=("GPTNeoX", "StableLm")),
}


def in_format(plan: Plan, skeleton: PreTrainedModel, wanted: str, stock: bool) -> Plan:
    """The plan for the format that is wanted. A native one may fix the width."""
    model_type = skeleton.config.model_type
    name = next((name for name, each in _FORMATS.items() if model_type in each.model_types), None)
    # StableLM's weights are all rewritten, so it is never chosen unasked.
    if not plan.sites or wanted == CUSTOM or (wanted == "auto" and name in (None, "stablelm")):
        return plan
    if name is None or (wanted == "stablelm" and name != wanted):
        obstacle: str | None = "stock transformers has no such class for it"
    else:
        sites = tuple(site.with_width(_FORMATS[name].width(site)) for site in plan.sites)
        obstacle = _obstacle(name, plan, sites, skeleton, stock)
        if obstacle is None:
            count = _empty(name, skeleton, sites[0]).num_parameters()
            return plan.model_copy(
                update={"format": name, "sites": sites, "parameters_after": count}
            )
    if wanted == "auto":
        return plan
    raise SurgeryError(
        f"This {plan.architecture} cannot be written with --format {wanted}: {obstacle}.",
        "Leave out --format; the result then loads with trust_remote_code=True.",
    )


def _obstacle(
    name: str, plan: Plan, sites: tuple[Site, ...], model: PreTrainedModel, stock: bool
) -> str | None:
    if not stock or _model_class(name, model) is None:
        return "stock transformers has no such class for it"
    if any(item.reason == LEFT_OUT for item in plan.skipped):
        return "only some of its MLPs are converted"
    if name == "stablelm" and not model.config.use_parallel_residual:
        return "its attention and MLP do not run in parallel"
    if sites[0].gate not in _FORMATS[name].gates:
        return f"that class has no {sites[0].gate} gate"
    if abs(sites[0].width / plan.sites[0].exact_width - 1) > TOLERANCE and (
        sites[0].width != plan.sites[0].width
    ):
        return "the width that the format fixes is not the one planned"
    return None


def _model_class(name: str, model: nn.Module) -> Any:
    return getattr(transformers, type(model).__name__.replace(*_FORMATS[name].classes), None)


def _empty(name: str, model: PreTrainedModel, site: Site) -> PreTrainedModel:
    model_class = _model_class(name, model)
    fields = model.config.to_dict() | _FORMATS[name].settings(model.config, site)
    for stale in ("model_type", "architectures", "auto_map", "_name_or_path"):
        fields.pop(stale, None)
    with init_empty_weights(include_buffers=False):
        empty = model_class._from_config(model_class.config_class(**fields), dtype=torch.float32)
    empty.tie_weights()
    return empty


@torch.no_grad()
def as_native(
    model: PreTrainedModel, plan: Plan, inputs: dict[str, Any], dtypes: Dtypes
) -> PreTrainedModel:
    """The grafted model as a stock class, checked to compute the same."""
    if plan.format == CUSTOM:
        return model

    def fused(gate: Tensor, up: Tensor) -> Tensor:
        dtypes.assign(both := nn.Parameter(torch.cat([gate, up]), False), dtypes.of(gate))
        return both

    native = _empty(plan.format, model, plan.sites[0])
    native_keys = native.state_dict().keys()
    state = dict(model.state_dict(keep_vars=True))
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    for site in plan.sites:
        parent = prefix + site.first.rpartition(".")[0]
        old_names = f"{site.first}.gate_proj", f"{site.first}.up_proj", site.second
        for kind in ("weight", "bias"):
            moved = [state.pop(f"{prefix}{old}.{kind}", None) for old in old_names]
            names: tuple[str, ...] = _FORMATS[plan.format].names
            # Older releases keep DINOv2's gate and up in one matrix.
            if f"{parent}.weights_in.{kind}" in native_keys:
                names, moved = ("weights_in", "weights_out"), [fused(*moved[:2]), moved[2]]
            state |= {
                f"{parent}.{n}.{kind}": t
                for n, t in zip(names, moved, strict=True)
                if t is not None
            }
    if plan.format == "stablelm":
        state = stablelm.weights(state, prefix, model.config)
    native.load_state_dict(state, assign=True)
    placed(native.requires_grad_(False).eval(), model.device)
    if model.can_generate():
        native.generation_config = model.generation_config
    if not outputs_agree(probe_outputs(native, inputs), probe_outputs(model, inputs), 2e-3):
        raise SurgeryError(
            f"The model's outputs change in the {plan.format} format.", "Give --format custom."
        )
    round_to(native, dtypes)
    return native
