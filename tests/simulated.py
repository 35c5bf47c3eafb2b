"""A second device, `sim`, that computes on the CPU. It raises where CUDA would on mixed devices,
and counts transfers, synchronisations and bytes.

Importing this makes it torch's accelerator for good, so only a process of its own does.
"""

import ctypes
import weakref
from collections import Counter
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
NAME, CPU = "sim", torch.device("cpu")
# In DLPack, the code for a device that is none of the usual ones.
_EXTENSION, _HOST = 12, 1
_MOVES = aten._to_copy.default, aten.copy_.default
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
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
DEVICE = torch.device(NAME, 0)


def _relabelled(tensor, kind):
    """The same memory, which DLPack says is on another kind of device."""
    capsule = torch._C._to_dlpack(tensor)
    address = _pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(address).value = kind
    return torch._C._from_dlpack(capsule)


def _is_there(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


class Device:
    """An allocation beyond `capacity` bytes raises as CUDA's does."""

    def __init__(self):
        self.capacity, self.used, self.peak, self.counts = float("inf"), 0, 0, Counter()

    def _allocated(self, tensor):
        storage = tensor.untyped_storage()
        if self.used + (size := storage.nbytes()) > self.capacity:
            raise torch.OutOfMemoryError("The simulated device is out of memory.")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._freed, size)
        return _relabelled(tensor, _EXTENSION)

    def _freed(self, size):
        self.used -= size

    def kernel(self, func, /, *args, **kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        wanted = kwargs.get("device")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func.redispatch(_ON_CPU, *args, **kwargs)
        stays = wanted is None or wanted.type == NAME
        self._note(func, args, kwargs, tensors, stays)
        originals = {}

        def on_host(tensor):
            host = _relabelled(tensor, _HOST) if _is_there(tensor) else tensor
            originals[id(host)] = tensor
            return host

        args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
        result = func(*args, **kwargs | ({"device": CPU} if wanted and stays else {}))

        def placed(tensor):
            if id(tensor) in originals:
                return originals[id(tensor)]
            return self._allocated(tensor) if stays else tensor

        return tree_map_only(torch.Tensor, placed, result)

    def _note(self, func, args, kwargs, tensors, stays):
        name = func.overloadpacket.__name__
        self.counts[name] += 1
        if func in _MOVES:
            is_copy = func is aten.copy_.default
            source, target = _is_there(args[is_copy]), _is_there(args[0]) if is_copy else stays
            self.counts["transfers"] += source != target
            # CUDA waits for its queue in either direction, unless it is told not to.
            is_eager = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            self.counts["uploads that wait"] += target and not source and not is_eager
            self.counts["synchronisations"] += source and not target
            return
        is_masked = name in _TAKE_CPU_INDICES and any(
            _is_there(each) and each.dtype == torch.bool for each in args[1]
        )
        sized_by_values = torch.Tag.dynamic_output_shape in func.tags and name != "index"
        reads = torch.Tag.data_dependent_output in func.tags
        self.counts["synchronisations"] += is_masked or sized_by_values or reads
        if name in _TAKE_CPU_INDICES and _is_there(args[0]):
            tensors = [args[0], *tree_leaves(args[2:3])]
        here = [each for each in tensors if not _is_there(each) and each.ndim]
        if here and "device" not in kwargs and any(map(_is_there, tensors)):
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}.")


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
    _library.impl(_operator, partial(device.kernel, _operator), "PrivateUse1")
torch.autograd.set_multithreading_enabled(False)
# As between the CPU and CUDA, a weight that moves stays the same object.
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl("_has_compatible_shallow_copy_type", lambda one, other: True, _key)
torch.accelerator.synchronize = lambda _=None: device.counts.update(["synchronisations"])
torch.accelerator.empty_cache = lambda: None
torch.accelerator.max_memory_allocated = lambda _=None: device.peak
torch.accelerator.get_memory_info = lambda _=None: (device.capacity - device.used, device.capacity)
