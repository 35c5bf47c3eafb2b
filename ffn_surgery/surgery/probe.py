"""Find a small input that a model runs on."""

import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.forward import float_outputs, run
from ffn_surgery.surgery.linears import is_linear, weight_of
from ffn_surgery.surgery.probe_inputs import arguments_of, guesses
from ffn_surgery.surgery.trace import noise_from_linears
from ffn_surgery.surgery.verify import REPORT_IT
from ffn_surgery.tasks.task import Probe


def find_probe(model: PreTrainedModel) -> Probe:
    """The first guess that runs. Give it a model on the CPU: a bad index can disable a GPU."""
    cause = f"Cannot run {type(model).__name__} on a probe input"
    faults = []
    with explained(cause, REPORT_IT), noise_from_linears(model):
        for inputs in guesses(model):
            try:
                with explained(cause, REPORT_IT):
                    return _tried(model, inputs)
            except SurgeryError as fault:
                faults.append(fault)
    unknown = SurgeryError(f"{cause}: it takes no text, images, audio or time series.", REPORT_IT)
    raise [*faults, unknown][0]


def _tried(model: PreTrainedModel, inputs: dict[str, Any]) -> Probe:
    positions: list[int] = []

    def count(module: nn.Module, args: Any, output: Tensor) -> None:
        positions.append(output[..., 0].numel())

    with ExitStack() as stack, torch.no_grad():
        for path, module in model.named_modules():
            in_a_layer = is_linear(module) and any(part.isdigit() for part in path.split("."))
            if in_a_layer and len(weight := weight_of(module)) > weight.shape[1]:
                stack.enter_context(module.register_forward_hook(count))
        output = run(model, inputs)
    if not float_outputs(output):
        raise ValueError("it returns no numbers to compare")
    values = sum(tensor.numel() for tensor in float_outputs(inputs))
    # Towers and stages differ in length. An image counts as what a typical MLP sees of it.
    typical = statistics.median_high(positions or [1])
    names = frozenset(output) if isinstance(output, Mapping) else frozenset()
    return Probe(inputs, arguments_of(model.forward), names, typical / values if values else 0.0)
