"""The formats that a model can be written in. A new one is an entry in TARGETS."""

from collections.abc import Callable

from ffn_surgery.errors import SurgeryError
from ffn_surgery.exporting.targets.custom import Target, Unfit
from ffn_surgery.exporting.targets.decoders import DECODERS
from ffn_surgery.exporting.targets.dinov2 import Dinov2
from ffn_surgery.exporting.targets.native import NO_CLASS, Native
from ffn_surgery.exporting.targets.stablelm import StableLM
from ffn_surgery.models.load import Loader
from ffn_surgery.surgery.site import CUSTOM, Plan

_T5_GATES = {"swiglu": ("silu", "silu"), "geglu": ("gelu", "gelu_new"), "reglu": ("relu", "relu")}

# In order of preference.
TARGETS: dict[str, Target] = {
    "t5": Native(
        ("t5",),
        lambda _, gate: {
            "feed_forward_proj": f"gated-{_T5_GATES[gate][0]}",
            "dense_act_fn": _T5_GATES[gate][1],
            "is_gated_act": True,
        },
        width_setting="d_ff",
        names=("wi_0", "wi_1", "wo"),
        gates=tuple(_T5_GATES),
    ),
    "dinov2": Dinov2(("dinov2", "dinov2_with_registers"), folded_types=("vit", "deit")),
    "dinov3": Native(("dinov3_vit",), lambda *_: {"use_gated_mlp": True, "hidden_act": "silu"}),
    "llama": Native(("arcee",), lambda *_: {"hidden_act": "silu"}, classes=("Arcee", "Llama")),
    "stablelm": StableLM((), folded_types=tuple(DECODERS)),
    CUSTOM: Target(),
}


def for_target(plan: Plan, loader: Loader, wanted: str) -> Plan:
    """The plan to fit, in the first target that `--format` allows and that can express it."""
    return _first(loader, wanted, lambda target: target.plan(plan, loader)) if plan.sites else plan


def as_written(plan: Plan, loader: Loader, wanted: str, multiple: int = 1) -> Plan:
    """The plan of a model that is fitted already, with the widths to store."""
    if not loader.source.is_converted or loader.source.is_grafted:
        return _first(loader, wanted, lambda target: target.written(plan, loader, multiple))
    if wanted not in (plan.format, "native", "auto"):
        raise SurgeryError(
            f"{loader.source.name} is in the {plan.format} format, which cannot become {wanted}.",
            "Leave out --format, or export a model in the custom format.",
        )
    try:
        return TARGETS[plan.format].written(plan, loader, multiple)
    except Unfit as reason:
        raise SurgeryError(
            f"This model cannot be padded: {reason}.", "Leave out --pad-to."
        ) from None


def _first(loader: Loader, wanted: str, planned: Callable[[Target], Plan]) -> Plan:
    obstacle = NO_CLASS
    for name, target in TARGETS.items():
        allowed = {"auto": True, "native": not target.has_code, name: True}
        if allowed.get(wanted) and target.suits(loader.config.model_type, wanted != "auto"):
            try:
                return planned(target).model_copy(update={"format": name})
            except Unfit as reason:
                obstacle = str(reason)
    raise SurgeryError(
        f"This {loader.classes.model.__name__} cannot be written with --format {wanted}: "
        f"{obstacle}.",
        "Leave out --format; the result then loads with trust_remote_code=True.",
    )
