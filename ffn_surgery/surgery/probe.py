"""A small input for any model, built from its forward signature and config."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

PROBE_TOKENS = 12


def probe_inputs(model: PreTrainedModel) -> dict[str, Any]:
    """The same inputs on every call, on the model's device."""
    generator = torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    config, main = model.config, model.main_input_name
    vision = getattr(config, "vision_config", None) or config

    def token_ids() -> Tensor:
        vocabulary = getattr(config.get_text_config(), "vocab_size", 8)
        # The lowest and highest ids tend to be special tokens.
        low, high = vocabulary // 4, vocabulary // 2
        return torch.randint(low, high, (2, PROBE_TOKENS), generator=generator)

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=generator).to(model.dtype)

    inputs: dict[str, Any] = {}
    # A dual encoder needs both towers; a model that generates text runs without an image.
    dual = {"input_ids", "pixel_values"} <= accepted.keys() and not model.can_generate()
    if main == "input_ids" or dual:
        inputs["input_ids"] = token_ids()
    if main == "pixel_values" or dual:
        size = getattr(vision, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = noise(getattr(vision, "num_channels", 3), height, width)
    if main == "input_features":
        inputs[main] = noise(config.num_mel_bins, 2 * config.max_source_positions)
    if main == "input_values":
        inputs[main] = noise(16_000)
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = token_ids()[: len(inputs[main])]

    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return inputs | ({"use_cache": False} if "use_cache" in accepted else {})
