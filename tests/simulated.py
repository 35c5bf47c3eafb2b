"""A second device, `sim`, that computes on the CPU. It raises where CUDA would on mixed devices,
and counts transfers, synchronisations and bytes.

Importing this makes it torch's accelerator for good, so only a process of its own does.
"""

import ctypes
import weakref
from collections import Counter
from functools import partial

import torch
from torch import Tensor
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
NAME, CPU = "sim", torch.device("cpu")
# In DLPack, the code for a device that is none of the usual ones.
_EXTENSION, _HOST = 12, 1
_MOVES = "_to_copy", "copy_"
_READ_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
_pointer_in.restype, _pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.zeros(0)

    def set_rng_state(self, state, device=None):
        pass


_setup_privateuseone_for_python_backend(NAME, _Backend())


def _relabelled(tensor, kind):
    """The same memory, which DLPack says is on another kind of device."""
    capsule = torch._C._to_dlpack(tensor)
    address = _pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(address).value = kind
    return torch._C._from_dlpack(capsule)


def _is_there(value):
    return isinstance(value, Tensor) and value.is_sim


def _mapped(change, value):
    """Far faster than a pytree."""
    if isinstance(value, Tensor):
        return change(value)
    is_nested = type(value) in (list, tuple)
    return type(value)([_mapped(change, each) for each in value]) if is_nested else value


class Device:
    """An allocation beyond `capacity` bytes raises as CUDA's does."""

    def __init__(self):
        self.capacity, self.used, self.peak = float("inf"), 0, 0
        self.counts, self._sizes = Counter(), {}
        self.on_wait = lambda: None

    def _allocated(self, tensor):
        storage = tensor.untyped_storage()
        if self.used + (size := storage.nbytes()) > self.capacity:
            raise torch.OutOfMemoryError("The simulated device is out of memory.")
        self.used += size
        self.peak = max(self.peak, self.used)
        self._sizes[weakref.ref(storage, self._freed)] = size
        return _relabelled(tensor, _EXTENSION)

    def _freed(self, reference):
        self.used -= self._sizes.pop(reference)

    def wait(self, *_):
        self.counts["synchronisations"] += 1
        self.on_wait()

    def kernel(self, operator):
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return partial(operator.redispatch, _ON_CPU)
        name, tags = operator.overloadpacket.__name__, {*operator.tags}
        reads = name != "index" and bool(tags & _READ_VALUES)

        def run(*args, **kwargs):
            originals, strays = {}, []

            def on_host(tensor):
                host = _relabelled(tensor, _HOST) if tensor.is_sim else tensor
                originals[id(host)] = tensor
                if host is tensor and tensor.ndim:
                    strays.append(tensor)
                return host

            def placed(tensor):
                if id(tensor) in originals:
                    return originals[id(tensor)]
                return self._allocated(tensor) if stays else tensor

            wanted = kwargs.get("device")
            stays = wanted is None or wanted.type == NAME
            hosts, named = (
                _mapped(on_host, args),
                {k: _mapped(on_host, v) for k, v in kwargs.items()},
            )
            if name in _MOVES:
                self._note_move(name, args, kwargs, stays)
            elif name in _INDEXING and args[0].is_sim:
                self._note_indices(args[1], strays)
            elif strays and wanted is None:
                raise RuntimeError(f"Expected all tensors to be on the same device in {operator}.")
            elif reads:
                self.wait()
            named |= {"device": CPU} if wanted and stays else {}
            return _mapped(placed, operator(*hosts, **named))

        return run

    def _note_move(self, name, args, kwargs, stays):
        source, target = (
            (args[1].is_sim, args[0].is_sim) if name == "copy_" else (args[0].is_sim, stays)
        )
        self.counts["transfers"] += source != target
        # CUDA waits for its queue in either direction, unless it is told not to.
        if source != target and (source or not (kwargs.get("non_blocking") or any(args[2:]))):
            self.wait()

    def _note_indices(self, indices, strays):
        """CUDA takes indices from the CPU, but no values."""
        if any(all(each is not index for index in indices) for each in strays):
            raise RuntimeError("Expected the values to be on the device that they are put on.")
        if strays or any(_is_there(each) and each.dtype == torch.bool for each in indices):
            self.wait()


def _operators():
    """Those that have a kernel of their own. The rest are made of these."""
    kinds = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    for name in torch._C._dispatch_get_all_op_names():
        space, _, full = name.partition("::")
        packet, _, overload = full.partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if space == "aten" and any(map(has, kinds)) and not has("PrivateUse1"):
            operator = getattr(getattr(aten, packet), overload or "default")
            if has("CPU") or not operator.is_view:
                yield operator


device = Device()
_library = torch.library.Library("aten", "IMPL")
for _operator in _operators():
    _library.impl(_operator, device.kernel(_operator), "PrivateUse1")
torch.autograd.set_multithreading_enabled(False)
# As between the CPU and CUDA, a weight that moves stays the same object.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl("_has_compatible_shallow_copy_type", lambda one, other: True, _key)
torch.accelerator.synchronize = device.wait
torch.accelerator.empty_cache = lambda: None
torch.accelerator.max_memory_allocated = lambda _=None: device.peak
torch.accelerator.get_memory_info = lambda _=None: (device.capacity - device.used, device.capacity)
