"""Find a small input that a model runs on."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ffn_surgery.errors import REPORT_IT, SurgeryError, explained
from ffn_surgery.models.linears import is_linear, weight_of
from ffn_surgery.models.patching import replaced_forward
from ffn_surgery.models.probe_inputs import arguments_of, guesses
from ffn_surgery.runtime.forward import float_outputs, run


@dataclass(frozen=True)
class Probe:
    """A small input that a model runs on, and what that shows of it.

    `positions_per_value` turns the size of an image or a clip into a number of tokens.
    """

    inputs: dict[str, Any]
    accepted: frozenset[str]
    outputs: frozenset[str]
    positions_per_value: float

    @property
    def constants(self) -> dict[str, Any]:
        """The arguments that every batch is given."""
        return {name: value for name, value in self.inputs.items() if not torch.is_tensor(value)}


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


@contextmanager
def noise_from_linears(model: nn.Module) -> Iterator[None]:
    """Make each linear return noise, so that a model without weights runs, and runs at once."""
    generator = torch.Generator().manual_seed(0)

    def noise(outputs: int, inputs: int, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if x.shape[-1] != inputs:
            raise ValueError(f"a linear layer of {inputs} inputs is given {x.shape[-1]}")
        return torch.randn(*x.shape[:-1], outputs, generator=generator).to(x)

    with ExitStack() as stack:
        for module in filter(is_linear, model.modules()):
            stack.enter_context(replaced_forward(module, partial(noise, *weight_of(module).shape)))
        yield
