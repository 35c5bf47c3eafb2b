"""The formats that a model can be written in. A new one is an entry in TARGETS."""

from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.targets.custom import Target, Unfit
from ffn_surgery.exporting.targets.native import NO_CLASS, Native
from ffn_surgery.exporting.targets.stablelm import STABLELM
from ffn_surgery.models.load import Loader
from ffn_surgery.surgery.site import CUSTOM, Plan

_T5_GATES = {"swiglu": ("silu", "silu"), "geglu": ("gelu", "gelu_new"), "reglu": ("relu", "relu")}

# In order of preference.
TARGETS: dict[str, Target] = {
    "t5": Native(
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
    "dinov2": Native(
        ("dinov2", "dinov2_with_registers"),
        lambda _, site: {"use_swiglu_ffn": True},
        width=lambda site: (int(site.hidden * 2 / 3) + 7) // 8 * 8,
    ),
    "dinov3": Native(
        ("dinov3_vit",),
        lambda _, site: {
            "intermediate_size": site.width,
            "use_gated_mlp": True,
            "hidden_act": "silu",
        },
    ),
    "llama": Native(
        ("arcee",),
        lambda _, site: {"intermediate_size": site.width, "hidden_act": "silu"},
        classes=("Arcee", "Llama"),
    ),
    "stablelm": STABLELM,
    CUSTOM: Target(),
}


def for_target(plan: Plan, loader: Loader, wanted: str) -> Plan:
    """The plan in the first target that `--format` allows, and that can express it."""
    if not plan.sites:
        return plan
    obstacle = NO_CLASS
    for name, target in TARGETS.items():
        allowed = {"auto": target.automatic, "native": not target.has_code, name: True}
        if allowed.get(wanted) and target.suits(loader.config.model_type):
            try:
                return target.plan(plan, loader).model_copy(update={"format": name})
            except Unfit as reason:
                obstacle = str(reason)
    raise SurgeryError(
        f"This {plan.architecture} cannot be written with --format {wanted}: {obstacle}.",
        "Leave out --format; the result then loads with trust_remote_code=True.",
    )
