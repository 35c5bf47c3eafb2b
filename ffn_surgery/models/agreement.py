"""Refuse a checkpoint whose config does not describe its weights, and name the tensor."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from ffn_surgery.errors import SurgeryError
from ffn_surgery.models.linears import is_linear
from ffn_surgery.models.source import UNQUANTISED
from ffn_surgery.models.weights import FLOATS, Weights

MISFIT = "Check that config.json belongs to these weights, or copy the checkpoint again."
# Published checkpoints leave these out when their task does not use them.
_OFTEN_ABSENT = re.compile(r"(^|\.)(pooler\.dense\.|masked_spec_embed$)")


def absent_weights(
    model: Any, info: Mapping[str, Any], weights: Weights, keys: Mapping[str, str]
) -> set[str]:
    """Those that the checkpoint lacks and can do without. `keys` are the names in its files."""
    name = weights.source.name
    for key, stored, built in sorted(info["mismatched_keys"]):
        raise misshapen(f"{keys.get(key, key)} of {name}", stored, built)
    optional = {key for key in info["missing_keys"] if _OFTEN_ABSENT.search(key)}
    if missing := sorted({*info["missing_keys"]} - optional):
        raise SurgeryError(
            f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.", MISFIT
        )
    # transformers would drop these with a warning.
    for key in sorted(info["unexpected_keys"]):
        if _is_meant_for(model, key):
            raise SurgeryError(
                f"{name} holds {keys.get(key, key)}, for which its config has no place.", MISFIT
            )
    for key, weight in model.named_parameters():
        stored = weights.stored.get(keys.get(key, ""), weight)
        if weight.dtype in FLOATS and stored.dtype.itemsize == 1:
            raise SurgeryError(
                f"{keys[key]} of {name} is quantised, as {stored.dtype}.", UNQUANTISED
            )
    return optional


def misshapen(what: str, stored: Any, built: Any) -> SurgeryError:
    return SurgeryError(
        f"{what} has the shape {list(stored)}, and its config gives {list(built)}.",
        f"{MISFIT} A config has one width for all its layers.",
    )


def _is_meant_for(model: Any, key: str) -> bool:
    """Whether it is of a layer beyond the last, or a bias of a layer's linear that has none.

    Anything else is taken to be another head's.
    """
    *path, kind = key.removeprefix(f"{model.base_model_prefix}.").split(".")
    for module in (model.base_model, model):
        in_a_layer = False
        for step in path:
            in_a_layer |= isinstance(module, nn.ModuleList)
            if isinstance(module, nn.ModuleList) and step.isdigit() and int(step) >= len(module):
                return True
            module = getattr(module, step, None)
        if in_a_layer and kind == "bias" and is_linear(module):
            return True
    return False
