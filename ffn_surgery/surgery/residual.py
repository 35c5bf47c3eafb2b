"""Follow an MLP's output to the residual stream, however the model writes the addition."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ffn_surgery.runtime.forward import tensors_in
from ffn_surgery.surgery.trace import is_transparent

_ADDITIONS = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor


class ResidualWatch(TorchDispatchMode):
    """`stream` is the output plus all that is added to it before anything else is done to it.

    First it may be multiplied by a `scale` for each feature, as LayerScale does. So
    `stream = scale * output + rest` always holds. If the output is normed first, rest is 0.
    """

    stream: Tensor
    scale: Tensor | None = None
    _followed: Tensor | None = None
    _untouched = True

    def following(self, output: Tensor) -> Self:
        # Copies, because later steps may work in place.
        self.stream, self._followed = output.clone(), output
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if uses := sum(tensor is self._followed for tensor in tensors_in(args)):
            adds = func in _ADDITIONS and uses == 1 and not kwargs
            scales = (
                self._untouched and func is torch.ops.aten.mul.Tensor and self._takes_scale(args)
            )
            self._untouched &= not (adds or scales)
            if (adds or scales or is_transparent(func)) and result.numel() == self.stream.numel():
                self.stream, self._followed = result.clone().reshape(self.stream.shape), result
            else:
                self._followed = None
        return result

    def _takes_scale(self, factors: Any) -> bool:
        features = self.stream.shape[-1:]
        for factor in tensors_in(factors):
            if isinstance(factor, nn.Parameter) and factor.shape == features:
                self.scale = factor.detach()
        return self.scale is not None
