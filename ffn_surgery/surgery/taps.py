"""Watch gradients pass through a model, keeping neither them nor many activations in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ffn_surgery.runtime.offload import Offload, address_of

HELD_BYTES = 400 << 20

# Called with a value and its gradient, each as (rows, features).
type Watcher = Callable[[Tensor, Tensor], None]


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor, watcher: Watcher) -> Tensor:
        ctx.watcher = watcher
        ctx.save_for_backward(value)
        # A copy, because later steps may work in place.
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (value,) = gradients, ctx.saved_tensors
        rows = -1, value.shape[-1]
        ctx.watcher(value.detach().reshape(rows), gradient.reshape(rows).nan_to_num(0, 0, 0))
        return gradient, None, None


def tapped(value: Tensor, watcher: Watcher) -> Tensor:
    """`value`, made to need a gradient even though the model's weights are frozen."""
    return _Tap.apply(value, value.new_zeros((), requires_grad=True), watcher)


def spilling(model: nn.Module, offload: Offload) -> AbstractContextManager[Any]:
    """For one backward pass: beyond HELD_BYTES, what it will need waits on disk."""
    weights = set(map(address_of, model.parameters()))
    store, held = offload.store(), 0

    def pack(tensor: Tensor) -> Tensor:
        nonlocal held
        tensor = tensor.detach()
        if not tensor.is_cpu or address_of(tensor) in weights:
            return tensor
        if held + tensor.nbytes <= HELD_BYTES:
            held += tensor.nbytes
            return tensor
        # Kernels may count on the order in which the axes lie in memory.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        return store.keep(tensor.permute(order)).permute([order.index(i) for i in sorted(order)])

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
