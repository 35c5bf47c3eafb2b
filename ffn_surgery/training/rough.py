"""Run linear layers in bf16. An MLP's always bear it, but the attention of some models does not."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ffn_surgery.modeling_swiglu import GatedProjection, module_at
from ffn_surgery.models.linears import is_linear
from ffn_surgery.models.patching import replaced_forward
from ffn_surgery.runtime.device import has_bfloat16
from ffn_surgery.surgery.site import Plan, Site

# Smaller products do not repay the casts.
_LEAST_FEATURES = 128


def wants_bfloat16(precision: str, plan: Plan, device: torch.device) -> bool:
    pays = plan.features >= _LEAST_FEATURES and has_bfloat16(device)
    return precision == "bfloat16" or (precision == "auto" and pays)


class Rough:
    def __init__(self, parts: Iterable[nn.Module] = ()) -> None:
        self._forwards = {part: partial(_in_bfloat16, part.forward) for part in parts}

    @classmethod
    def mlps(cls, models: Sequence[nn.Module], sites: Sequence[Site]) -> "Rough":
        return cls(part for model in models for site in sites for part in _parts(model, site))

    def with_linears_of(self, layers: Iterable[nn.Module]) -> "Rough":
        inside = {each for part in self._forwards for each in part.modules()}
        others = (each for layer in layers for each in layer.modules() if each not in inside)
        return Rough([*self._forwards, *filter(_is_plain, others)])

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part, forward in self._forwards.items():
                stack.enter_context(replaced_forward(part, forward))
            yield


def _is_plain(module: nn.Module) -> bool:
    """A router's choice must not turn on rounding, and so small a product gains nothing."""
    return is_linear(module) and min(module.get_parameter("weight").shape) >= _LEAST_FEATURES


def _parts(model: nn.Module, site: Site) -> Iterator[nn.Module]:
    """By their parents, since a native format has other names for them."""
    for path in (site.first, site.second):
        # Another release of transformers may have moved it, which costs only time.
        with suppress(AttributeError):
            for child in module_at(model, path.rpartition(".")[0]).children():
                # Each converted model brings its own copy of the class.
                if is_linear(child) or type(child).__name__ == GatedProjection.__name__:
                    yield child


def _in_bfloat16(forward: Callable[..., Tensor], x: Tensor, *others: Any, **named: Any) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return forward(x, *others, **named).to(x.dtype)
