"""Run a model's MLPs in bf16. They hold most of its products, and unlike attention they bear it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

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


class RoughMLPs:
    def __init__(self, models: Sequence[nn.Module], sites: Sequence[Site]) -> None:
        parts = (part for model in models for site in sites for part in _parts(model, site))
        self._forwards = {part: partial(_in_bfloat16, part.forward) for part in parts}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part, forward in self._forwards.items():
                stack.enter_context(replaced_forward(part, forward))
            yield


def _parts(model: nn.Module, site: Site) -> Iterator[nn.Module]:
    """By their parents, since a native format has other names for them."""
    for path in (site.first, site.second):
        # Another release of transformers may have moved it, which costs only time.
        with suppress(AttributeError):
            for child in module_at(model, path.rpartition(".")[0]).children():
                # Each converted model brings its own copy of the class.
                if is_linear(child) or type(child).__name__ == GatedProjection.__name__:
                    yield child


def _in_bfloat16(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return forward(x).to(x.dtype)
