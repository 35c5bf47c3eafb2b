"""The names that weights have in a file. They outlast a release of transformers; paths do not."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from ffn_surgery.modeling_swiglu import SwiGLUModel, block_keys, described, loaded_name, module_at


def as_stored(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """These weights as `save_pretrained` writes them: named as in the file they were read from."""
    return revert_weight_conversion(model, dict(weights))


def name_blocks(model: PreTrainedModel, planned: list[dict[str, Any]]) -> dict[str, Any]:
    """Each block's paths in this release, with the stored names that any other can follow.

    A model that fuses every gate_proj with its up_proj as it loads would fuse ours too, unless they
    are stored under their paths. Such a model is set to be saved that way.
    """
    specs = model.swiglu_blocks if isinstance(model, SwiGLUModel) else planned
    keys = {weight: key for key, weight in model.named_parameters()}
    gates = [keys[module_at(model, block_keys(spec)[0])] for spec in specs]
    fusing = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]
    if any(each.rename_source_key(gate)[1] for each in fusing for gate in gates):
        model._weight_conversions = []
    return described(model, specs)


def stored_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """For each name that loading gave a tensor, its key in the files."""
    conversions, own = model._weight_conversions or (), model.state_dict().keys()
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    base, found = f"{model.base_model_prefix}.", {}
    for key in sorted(keys):
        names = [loaded_name(key, conversions)]
        for converter in converters:
            first, matched = converter.rename_source_key(names[0])
            if matched:
                parts = converter.target_patterns
                names = [first.replace(parts[0], part) for part in parts]
                break
        for name in names:
            places = name, base + name, name.removeprefix(base), key
            found[next((place for place in places if place in own), name)] = key
    return found
