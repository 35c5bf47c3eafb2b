"""Watch gradients pass through a model, keeping neither them nor many activations in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ffn_surgery.runtime.device import free_memory
from ffn_surgery.runtime.offload import Offload, address_of

HELD_BYTES = 400 << 20
_HELD_SHARE = 0.5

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
    """For one backward pass: beyond HELD_BYTES, or a share of a device's free memory, what it will
    need waits on disk.
    """
    weights, device = set(map(address_of, model.parameters())), next(model.parameters()).device
    store = offload.store()
    room = HELD_BYTES if device.type == "cpu" else _HELD_SHARE * free_memory(device)

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        nonlocal room
        tensor = tensor.detach()
        if tensor.device != device or address_of(tensor) in weights:
            return tensor, tensor.device
        if tensor.nbytes <= room:
            room -= tensor.nbytes
            return tensor, device
        # Kernels may count on the order in which the axes lie in memory.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        kept = store.keep(tensor.permute(order))
        return kept.permute([order.index(i) for i in sorted(order)]), device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))
