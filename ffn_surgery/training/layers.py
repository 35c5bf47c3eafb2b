"""A model's repeated layers: the units that are sharded, recomputed, compiled and matched."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ffn_surgery.models.linears import is_linear
from ffn_surgery.runtime.device import fast_products

_CONTAINERS = nn.ModuleList, nn.ModuleDict


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The outermost members of lists that hold a linear layer and share no weight with others."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)

    def stands_alone(module: nn.Module) -> bool:
        is_block = not isinstance(module, _CONTAINERS) and not is_linear(module)
        own = all(everywhere[weight] == count for weight, count in uses(module).items())
        return is_block and own and any(map(is_linear, module.modules()))

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if isinstance(parent, nn.ModuleList) and stands_alone(child):
                yield child
            else:
                yield from within(child)

    return list(within(model))


def recompute_activations(layer: nn.Module, device: torch.device) -> None:
    """transformers' own switch works only with dropout on."""
    layer.forward = partial(
        checkpoint,
        layer.forward,
        use_reentrant=False,
        # The second run must take the same path through the products as the first.
        context_fn=lambda: (nullcontext(), fast_products(device)),
    )
