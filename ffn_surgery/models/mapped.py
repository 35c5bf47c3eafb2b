"""Load a model that does not fit in memory, one weight at a time."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from ffn_surgery.models.agreement import misshapen
from ffn_surgery.runtime.offload import Offload

type _Owners = list[tuple[Any, str]]
# Reads those weights of a module that are still on disk, and returns them.
type Fill = Callable[[nn.Module], list[nn.Parameter]]


def load_through(offload: Offload, from_pretrained: Callable[..., Any]) -> tuple[Any, Any]:
    """A model and its loading info. If `offload` holds weights, each is copied into its files."""
    if not offload.holds_weights:
        return from_pretrained(output_loading_info=True)
    with left_on_disk(from_pretrained, offload.folder, offload.store().keep) as (model, info, fill):
        fill(model)
    return model, info


@contextmanager
def left_on_disk(
    from_pretrained: Callable[..., Any], folder: Path | None, keep: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Any, Any, Fill]]:
    """transformers still renames and converts the weights, and accelerate finds them."""
    # It would warn that the weights are on the meta device, which they do not stay on.
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=folder) as converted:
        model, info = from_pretrained(
            output_loading_info=True, device_map={"": "disk"}, offload_folder=converted
        )
        hooks: dict[nn.Module, Any] = {
            module: getattr(module, "_hf_hook", None) for module in model.modules()
        }
        places = [
            (weight, module, name)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
        ]
        for hook in hooks.values():
            # accelerate would try to put back the weights that the checkpoint lacks.
            for name in [*getattr(hook, "original_devices", ())]:
                if hook.weights_map.prefix + name not in hook.weights_map.dataset.all_keys:
                    del hook.original_devices[name]
        remove_hook_from_module(model, recurse=True)
        for module in model.modules():
            vars(module).pop("forward", None)
        del model.hf_device_map
        unread: dict[Tensor, _Owners] = defaultdict(list)
        for weight, module, name in places:
            setattr(module, name, weight)
            unread[weight].append((module, name))

        def fill(part: nn.Module) -> list[nn.Parameter]:
            filled = []
            for weight in [weight for weight in part.parameters() if weight in unread]:
                owners = unread.pop(weight)
                filled.append(
                    nn.Parameter(keep(_read(weight, owners, hooks)), weight.requires_grad)
                )
                for module, name in owners:
                    setattr(module, name, filled[-1])
            return filled

        yield model.requires_grad_(False).eval(), info, fill


def _read(weight: Tensor, owners: _Owners, hooks: dict[nn.Module, Any]) -> Tensor:
    """A tied weight is stored under one of its names. The loading info lists a missing one."""
    if not weight.is_meta:
        return weight.data
    for module, name in owners:
        with suppress(KeyError):
            stored = hooks[module].weights_map[name]
            if stored.shape != weight.shape:
                raise misshapen(hooks[module].weights_map.prefix + name, stored.shape, weight.shape)
            return stored.to(weight.dtype)
    return torch.zeros_like(weight, device="cpu")
