"""DINOv2 with `use_swiglu_ffn`, and ViT and DeiT rewritten as that.

They are DINOv2 with a LayerScale of one. DeiT's distillation token is a register, which gets no
position embedding, so its own is added to it. DINOv2's classifier also reads the patches' mean, and
that half of it is padded with zeros.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.exporting.targets.custom import Unfit
from ffn_surgery.exporting.targets.native import Native, State
from ffn_surgery.models.classes import Classes
from ffn_surgery.surgery.site import Plan, Site

_LARGEST_RATIO = 16
_CLASSES = {"vit": "Dinov2", "deit": "Dinov2WithRegisters"}
_PROCESSORS = {"vit": "ViTImageProcessor", "deit": "DeiTImageProcessor"}
_UNUSED = "intermediate_size", "encoder_stride", "pooler_output_size", "pooler_act"
_RENAMED = {
    r"^layers\.": "encoder.layer.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "distillation_token": "register_tokens",
}


def _width(hidden: int) -> int:
    return (int(hidden * 2 / 3) + 7) // 8 * 8


def _ratios(config: Any) -> dict[int, int]:
    """The widths that the class can have, and the `mlp_ratio` that gives each."""
    return {_width(ratio * config.hidden_size): ratio for ratio in range(1, _LARGEST_RATIO + 1)}


class Dinov2(Native):
    has_any_width = False

    def class_name(self, name: str, config: Any) -> str:
        if config.model_type not in _CLASSES:
            return name
        if not name.endswith("ForImageClassification"):
            raise Unfit("DINOv2 has no place for its pooler or its head")
        return f"{_CLASSES[config.model_type]}ForImageClassification"

    def fields(self, config: Any, gate: str) -> dict[str, Any]:
        fields = config.to_dict() | {"use_swiglu_ffn": True}
        if config.model_type not in _CLASSES:
            return fields
        own = {"num_register_tokens": 1} if config.model_type == "deit" else {}
        return {key: value for key, value in fields.items() if key not in _UNUSED} | own

    def width_fields(self, config: Any, width: int) -> dict[str, Any]:
        return {"mlp_ratio": _ratios(config)[width]}

    def fitted_width(self, site: Site) -> int:
        return _width(site.hidden)

    def stored_width(self, config: Any, width: int, multiple: int) -> int:
        for each in _ratios(config):
            if each >= width and not each % multiple:
                return each
        raise Unfit(f"that class has no width from {width} up that divides by {multiple}")

    def weights(self, state: State, prefix: str, config: Any, native: PreTrainedModel) -> State:
        wanted = native.state_dict()
        if config.model_type in _CLASSES:
            state = _from_vit(state, prefix, f"{native.base_model_prefix}.")
            fill = {"lambda1": torch.ones, "mask_token": torch.zeros}
            for key in wanted.keys() - state.keys():
                if make := fill.get(key.rpartition(".")[2]):
                    state[key] = nn.Parameter(make(wanted[key].shape))
        # Older releases of transformers keep gate and up in one matrix.
        for key in (key for key in wanted if ".weights_in." in key):
            parts = [state.pop(key.replace("weights_in", name)) for name in self.names]
            state[key] = nn.Parameter(torch.cat(parts[:2]))
            state[key.replace("weights_in", "weights_out")] = parts[2]
        return state

    def finish(self, config: dict[str, Any], plan: Plan, classes: Classes, folder: Path) -> None:
        """A processor that names no class would become DINOv2's, which crops."""
        super().finish(config, plan, classes, folder)
        path = folder / "preprocessor_config.json"
        if (name := _PROCESSORS.get(classes.config.model_type)) and path.is_file():
            settings = json.loads(path.read_bytes())
            if not settings.keys() & {"image_processor_type", "feature_extractor_type"}:
                path.write_text(json.dumps(settings | {"image_processor_type": name}, indent=2))


def _from_vit(state: State, old_prefix: str, prefix: str) -> State:
    new = {}
    for key, tensor in state.items():
        name = key.removeprefix(old_prefix)
        for before, after in _RENAMED.items():
            name = re.sub(before, after, name)
        new[prefix * key.startswith(old_prefix) + name] = tensor
    register, places = (
        f"{prefix}embeddings.{n}" for n in ("register_tokens", "position_embeddings")
    )
    if register in new:
        first, own, rest = new[places].tensor_split((1, 2), dim=1)
        new[register] = nn.Parameter(new[register] + own)
        new[places] = nn.Parameter(torch.cat([first, rest], dim=1))
    return new
