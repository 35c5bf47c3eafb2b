"""Makes peft's usual targets reach all three matrices of a block.

ffn_surgery copies this file, as it is, into every model that it converts. A block's down matrix has
the name of the MLP's second linear, and its gate and up lie inside the first. So `down_proj` would
match nothing, in silence, and the first linear's name a module that peft cannot adapt.
"""

import copy
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from torch import nn

from .modeling_swiglu import gated_slot, module_at, present_blocks


def reach_blocks(tuner: nn.Module) -> None:
    """Have one of peft's tuners spell out its targets, before it looks for them."""
    inject = tuner.inject_adapter

    def inject_adapter(model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        _spell_out(tuner, tuner.peft_config[adapter_name], model)  # type: ignore[index]
        return inject(model, adapter_name, *args, **kwargs)  # type: ignore[operator]

    vars(tuner)["inject_adapter"] = inject_adapter


def _spell_out(tuner: Any, config: Any, model: Any) -> None:
    # Given an import statement, transformers would not load the model without peft.
    check_target_module_exists = import_module(
        "peft.tuners.tuners_utils"
    ).check_target_module_exists
    asked = copy.copy(config)
    usual = getattr(tuner, "target_module_mapping", {}).get(model.config.model_type)
    asked.target_modules = getattr(config, "target_modules", None) or usual
    if not hasattr(config, "target_modules") or asked.target_modules in (None, "all-linear"):
        return

    def is_asked(name: str) -> bool:
        return bool(check_target_module_exists(asked, name))

    found = {name for name, _ in model.named_modules() if is_asked(name)}
    wanted = set(found)
    for slot, name, others in _matrices(model):
        wanted -= {slot}
        if any(map(is_asked, others)) and _is_allowed(asked, name, check_target_module_exists):
            wanted.add(name)
    if wanted != found:
        config.target_modules = wanted


def _is_allowed(asked: Any, name: str, check: Callable[[Any, str], object]) -> bool:
    """The user may have excluded it by its own name."""
    named = copy.copy(asked)
    named.target_modules = {name}
    return bool(check(named, name))


def _matrices(model: Any) -> Iterator[tuple[str, str, list[str]]]:
    """For each: its block's slot, its name, and the other names that it may be asked for by."""
    names = {module: name for name, module in model.named_modules()}
    for spec in present_blocks(model):
        slot, down = (names[module_at(model, path)] for path in (gated_slot(spec), spec["second"]))
        parent, _, own = slot.rpartition(".")
        yield slot, down, [f"{down.rpartition('.')[0]}.down_proj"]
        for part in ("gate_proj", "up_proj"):
            # Where the first linear was itself called up_proj, that name means up alone.
            yield slot, f"{slot}.{part}", [f"{parent}.{part}"] + [slot] * (own != "up_proj")
