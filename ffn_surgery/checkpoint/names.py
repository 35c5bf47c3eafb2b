"""The names that weights have in a file. They outlast a release of transformers; paths do not."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from ffn_surgery.modeling_swiglu import SwiGLUModel, block_keys, loaded_name, module_at
from ffn_surgery.surgery.site import Plan


def as_stored(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """These weights as `save_pretrained` writes them: named as in the file they were read from."""
    return revert_weight_conversion(model, dict(weights))


def name_blocks(model: PreTrainedModel, plan: Plan) -> list[dict[str, Any]]:
    """Each block's paths in this release, with the stored names that any other can follow.

    A model that fuses every gate_proj with its up_proj as it loads would fuse ours too, unless they
    are stored under their paths. Such a model is set to be saved that way.
    """
    planned = [site.spec() for site in plan.sites]
    specs = model.swiglu_blocks if isinstance(model, SwiGLUModel) else planned
    keys = {weight: key for key, weight in model.named_parameters()}
    blocks = [[module_at(model, path) for path in block_keys(spec)] for spec in specs]
    fusing = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]
    if any(each.rename_source_key(keys[gate])[1] for each in fusing for gate, _ in blocks):
        model._weight_conversions = []
    return [
        {**spec, "stored_as": [next(iter(as_stored(model, {keys[w]: w}))) for w in weights]}
        for spec, weights in zip(specs, blocks, strict=True)
    ]


def unused_weights(
    model: PreTrainedModel, files: Iterable[Path], unexpected: Collection[str]
) -> dict[str, Tensor]:
    """What these files hold that the model had no place for, by the names that loading gave it."""
    unused: dict[str, Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            stored = {
                loaded_name(key, model._weight_conversions): key for key in file.offset_keys()
            }
            unused |= {key: file.get_tensor(stored[key]) for key in stored if key in unexpected}
    # Old checkpoints also store masks and position ids, which are no weights.
    return {key: t for key, t in unused.items() if t.is_floating_point() and t.ndim in (1, 2)}
