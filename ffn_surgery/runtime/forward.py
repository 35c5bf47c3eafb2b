"""One forward pass, with the same random draws in every model that is given the same input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ffn_surgery.runtime.device import uploaded

# Larger values are masks, such as the logits of padding.
_LARGEST_OUTPUT = 1e8


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def float_outputs(output: object) -> list[Tensor]:
    return [t for t in tensors_in(output) if t.is_floating_point() and t.ndim and t.numel()]


def unmasked(output: Tensor, judged_by: Tensor) -> Tensor:
    """With zeros where `judged_by` holds a mask. A NaN stays."""
    return output.masked_fill(judged_by.abs() > _LARGEST_OUTPUT, 0)


def run(model: nn.Module, inputs: Mapping[str, Any], seed: int = 0) -> Any:
    """Some models draw masks or noise even with dropout off, and some change their inputs."""
    weight = next(model.parameters())

    def copy(tensor: Tensor) -> Tensor:
        dtype = weight.dtype if tensor.is_floating_point() else tensor.dtype
        return uploaded(tensor.to(dtype, copy=True), weight.device)

    gpus = [weight.device.index] if weight.is_cuda else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(seed)
        return model(**tree_map_only(Tensor, copy, dict(inputs)))


def generate(model: Any, *args: Any, **settings: Any) -> Tensor:
    """In this process alone. By default a model under FSDP would wait for the others."""
    return model.generate(*args, synced_gpus=False, **settings)


def greedy(model: Any, inputs: Mapping[str, Tensor], tokens: int, **settings: Any) -> Tensor:
    """Whatever way of decoding the model was saved with."""
    placed = {name: value.to(model.device) for name, value in inputs.items()}
    plainly = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    return generate(model, **placed, **plainly, max_new_tokens=tokens, **settings)


def continuation(model: Any, inputs: Mapping[str, Tensor], tokenizer: Any, tokens: int) -> str:
    """What a decoder writes after one prompt."""
    written = greedy(model, inputs, tokens)[0, inputs["input_ids"].shape[1] :]
    return str(tokenizer.decode(written, skip_special_tokens=True))
