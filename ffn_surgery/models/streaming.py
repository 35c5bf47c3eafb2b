"""Run a model that does not fit on its GPU: each matrix is sent there when it is needed."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ffn_surgery.models.linears import is_linear
from ffn_surgery.runtime.device import free_memory
from ffn_surgery.runtime.offload import address_of
from ffn_surgery.runtime.progress import log

# Shares of the free memory. The rest is for activations and the solves.
_FOR_WEIGHTS, _FOR_COPIES = 0.6, 0.25

_active: ContextVar["Streaming | None"] = ContextVar("streaming", default=None)


class Streaming(TorchDispatchMode):
    """An operation that reads a parked matrix gets a copy on the device.

    That is below autograd, so a backward pass holds no copies either. The latest ones are kept, up
    to `room` bytes, so the layer that is being fitted is sent once.
    """

    def __init__(self, device: torch.device, room: float) -> None:
        super().__init__()
        self.device, self.room = device, room
        # The tensors are held so that no other can take their address.
        self._parked: dict[int, Tensor] = {}
        self._copies: OrderedDict[object, Tensor] = OrderedDict()

    def place(self, module: nn.Module) -> None:
        needed = {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)}
        if hasattr(module, "device"):
            # A model's device is that of its first weight.
            needed.add(id(next(module.parameters())))
        for each in module.modules():
            for name, buffer in each.named_buffers(recurse=False):
                setattr(each, name, buffer.to(self.device))
            for weight in each.parameters(recurse=False):
                if is_linear(each) and weight.ndim == 2 and id(weight) not in needed:
                    self._parked[address_of(weight)] = weight.data
                else:
                    weight.data = weight.data.to(self.device)

    def _fetched(self, tensor: Tensor) -> Tensor:
        if address_of(tensor) not in self._parked:
            return tensor
        key = tensor.data_ptr(), tensor.shape, tensor.stride()
        if key not in self._copies:
            self._copies[key] = tensor.to(self.device, copy=True)
        self._copies.move_to_end(key)
        copy = self._copies[key]
        while sum(each.nbytes for each in self._copies.values()) > self.room:
            self._copies.popitem(last=False)
        return copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func._schema.is_mutable
            and torch.is_tensor(args[0])
            and address_of(args[0]) in self._parked
        ):
            self._copies.clear()
        elif not func.is_view:
            args, kwargs = tree_map_only(Tensor, self._fetched, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def streaming_if_needed(device: torch.device, weight_bytes: int) -> Iterator[None]:
    free = free_memory(device)
    if weight_bytes <= _FOR_WEIGHTS * free:
        yield
        return
    log(f"The weights do not fit on {device}, so each is sent there as it is needed.")
    token = _active.set(mode := Streaming(device, _FOR_COPIES * free))
    try:
        with mode:
            yield
    finally:
        _active.reset(token)


def placed[Module: nn.Module](module: Module, device: torch.device) -> Module:
    """`module.to(device)`, but while streaming, its matrices stay where they are."""
    if mode := _active.get():
        mode.place(module)
        return module
    return module.to(device)
