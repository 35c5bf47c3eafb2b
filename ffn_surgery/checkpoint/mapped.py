"""Load a model that does not fit in memory, one weight at a time."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from ffn_surgery.scratch import Scratch

_Owners = list[tuple[Any, str]]


def load_through(scratch: Scratch, from_pretrained: Callable[..., Any]) -> tuple[Any, Any]:
    """A model and its loading info. If `scratch` holds weights, each is copied into its files.

    transformers still renames and converts the weights, but leaves them on disk for accelerate.
    """
    if not scratch.holds_weights:
        return from_pretrained(output_loading_info=True)
    # It would warn that the weights are on the meta device, which they do not stay on.
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=scratch.folder) as folder:
        model, info = from_pretrained(
            output_loading_info=True, device_map={"": "disk"}, offload_folder=folder
        )
        owners: dict[Tensor, _Owners] = defaultdict(list)
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                owners[weight].append((module, name))
        shelf = scratch.shelf()
        loaded = [nn.Parameter(shelf.keep(_read(*pair)), False) for pair in owners.items()]
        remove_hook_from_module(model, recurse=True)
    for weight, places in zip(loaded, owners.values(), strict=True):
        for module, name in places:
            setattr(module, name, weight)
    for module in model.modules():
        vars(module).pop("forward", None)
    del model.hf_device_map
    return model, info


def _read(weight: Tensor, owners: _Owners) -> Tensor:
    """A tied weight is stored under one of its names. The loading info lists a missing one."""
    if not weight.is_meta:
        return weight.data
    for module, name in owners:
        with suppress(KeyError):
            return module._hf_hook.weights_map[name].to(weight.dtype)
    return torch.zeros_like(weight, device="cpu")
