"""Record the data flow of one forward pass, with each linear layer as a single step."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ffn_surgery.models.linears import is_linear, is_one_by_one
from ffn_surgery.models.patching import sharing_weights
from ffn_surgery.runtime.forward import float_outputs, run, tensors_in

# Operations that keep every value and its place in the last dimension. Dropout is off.
_TRANSPARENT = {"view", "_unsafe_view", "_reshape_alias", "alias", "detach", "clone", "_to_copy"}
_UNTAGGED_POINTWISE = {"hardswish", "hardswish_", "_prelu_kernel"}


def is_transparent(operation: Any) -> bool:
    return operation.overloadpacket.__name__ in _TRANSPARENT


@dataclass(eq=False)
class Step:
    """One operation, or one call of a linear layer."""

    name: str
    sources: list["Step"]
    linear: bool = False
    one_by_one: bool = False
    transparent: bool = False
    pointwise: bool = False
    shape: tuple[int, ...] = ()
    users: list["Step"] = field(default_factory=list)


@dataclass(frozen=True)
class Call:
    """One call of a module: the shapes of its inputs, and the steps that ran inside."""

    input_shapes: list[tuple[int, ...]]
    steps: range


class Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        # Holding each tensor stops its id from being used again.
        self._producers: dict[int, tuple[Step, Tensor]] = {}
        self._open_calls: list[tuple[list[tuple[int, ...]], int]] = []
        self._inside_linear = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._inside_linear and tensors_in(result):
            step = self._record(func.overloadpacket.__name__, (args, kwargs), result)
            step.transparent = is_transparent(func)
            step.pointwise = torch.Tag.pointwise in func.tags or step.name in _UNTAGGED_POINTWISE
        return result

    def _record(self, name: str, inputs: object, outputs: object) -> Step:
        known = (self._producers.get(id(tensor)) for tensor in tensors_in(inputs))
        step = Step(name, [entry[0] for entry in known if entry])
        for source in step.sources:
            source.users.append(step)
        for tensor in tensors_in(outputs):
            self._producers[id(tensor)] = step, tensor
            step.shape = tuple(tensor.shape)
        self.steps.append(step)
        return step

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        shapes = [tuple(tensor.shape) for tensor in float_outputs((args, kwargs))]
        self._open_calls.append((shapes, len(self.steps)))
        self._inside_linear = is_linear(module) or is_one_by_one(module)

    def _leave(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if is_linear(module) or is_one_by_one(module):
            self._inside_linear = False
            step = self._record(path, (args, kwargs), output)
            step.linear, step.one_by_one = is_linear(module), is_one_by_one(module)
        shapes, first_step = self._open_calls.pop()
        self.calls[module].append(Call(shapes, range(first_step, len(self.steps))))


class Function(nn.Module):
    """A plain function as a module, so that its calls are seen."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.name = function, function.__name__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def with_functions_as_modules[Model: nn.Module](model: Model) -> Model:
    """A copy in which an attribute such as `self.act = F.relu` is a slot like any other."""
    model = sharing_weights(model)
    for module in list(model.modules()):
        for name, value in list(vars(module).items()):
            if (inspect.isfunction(value) or inspect.isbuiltin(value)) and name != "forward":
                setattr(module, name, Function(value))
    return model


def trace(model: nn.Module, inputs: Mapping[str, Any]) -> Trace:
    recorder = Trace()
    with ExitStack() as stack:
        for path, module in model.named_modules():
            leave = partial(recorder._leave, path)
            stack.enter_context(module.register_forward_pre_hook(recorder._enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        with torch.no_grad(), recorder:
            run(model, inputs)
    return recorder
