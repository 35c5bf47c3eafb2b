"""Put off a model's last product, so that its vocabulary can be scored a slice at a time."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ffn_surgery.data.batch import Batch
from ffn_surgery.runtime.forward import run

# A GPU needs larger products to be kept busy.
LOGITS_AT_ONCE = {"cpu": 1 << 24, "other": 1 << 27}
# Stand-in logits of this size show up a cap or a clamp.
_STRESS = 30.0


class _Reached(BaseException):
    """Ends a forward pass early. It is no Exception, so that a model's code cannot swallow it."""


class Logits(NamedTuple):
    """`states @ weight.T + bias`, not yet multiplied out. `states` is (predictions, d)."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None

    def of(self, rows: slice) -> "Logits":
        return self._replace(states=self.states[rows])

    def columns(self) -> Tensor:
        """(vocabulary, predictions), in float32. A CPU makes these 1.4 times as fast as rows."""
        logits = functional.linear(self.weight, self.states, None).float()
        return logits if self.bias is None else logits.add_(self.bias[:, None])

    def log_probabilities(self) -> Tensor:
        logits = functional.linear(self.states, self.weight, None).float()
        return (logits if self.bias is None else logits.add_(self.bias)).log_softmax(-1)

    def slices(self) -> list[slice]:
        """Of nearly equal size."""
        at_once = LOGITS_AT_ONCE["cpu" if self.states.is_cpu else "other"]
        rows = len(self.states)
        size = math.ceil(rows / math.ceil(rows * len(self.weight) / at_once))
        return [slice(start, start + size) for start in range(0, rows, size)]


def slices(batch: Batch, logits: Logits) -> Iterator[tuple[Batch, slice]]:
    """The batch with only some of its predictions, and which rows of the logits those are."""
    assert batch.mask is not None
    number = batch.mask.flatten().cumsum(0).view_as(batch.mask)
    for rows in logits.slices():
        yield replace(batch, mask=batch.mask & (number > rows.start) & (number <= rows.stop)), rows


@dataclass(frozen=True)
class Head:
    """A model's logits are `scale` times the output of its last linear layer, plus `shift`."""

    scale: float
    shift: Tensor | None

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, inputs: dict[str, Any]) -> "Head | None":
        """None if the model does anything else to that output, or has no such layer."""
        linear = model.get_output_embeddings()
        if getattr(type(linear), "forward", None) is not nn.Linear.forward:
            return None
        given: list[Tensor] = []

        def logits_from(size: float) -> Tensor:
            def stand_in(module: nn.Module, args: Any, output: Tensor) -> Tensor:
                noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
                given.append((size * noise).to(output))
                return given[-1].clone()

            with linear.register_forward_hook(stand_in):
                return run(model, inputs).logits.float()

        at_zero, logits = logits_from(0), logits_from(_STRESS)
        if len(given) != 2 or given[1].shape != logits.shape:
            return None
        shift, output = at_zero.flatten(0, -2)[0], given[1].double()
        scale = float(f"{((logits - shift) * output).sum() / output.square().sum():.7g}")
        tolerance = 16 * _STRESS * abs(scale) * torch.finfo(given[1].dtype).eps
        if not (logits - shift - scale * output).abs().max() <= tolerance:
            return None
        return cls(scale, shift if shift.any() else None)

    def matches(self, other: "Head") -> bool:
        if self.shift is None or other.shift is None:
            return self.shift is other.shift and self.scale == other.scale
        return torch.equal(self.shift, other.shift) and self.scale == other.scale

    def logits(self, model: Any, batch: Batch) -> Logits:
        linear, seen = model.get_output_embeddings(), []

        def stop(module: nn.Module, args: Any) -> None:
            seen.append(args[0])
            raise _Reached

        with linear.register_forward_pre_hook(stop), suppress(_Reached):
            batch.run(model)
        states, weight, bias = batch.at_mask(seen[0]), linear.weight, linear.bias
        if self.scale != 1:
            states, bias = self.scale * states, None if bias is None else self.scale * bias
        if self.shift is not None:
            bias = (self.shift if bias is None else bias + self.shift).to(weight)
        if torch.is_autocast_enabled(kind := weight.device.type):
            # Or autocast would do it again for every slice.
            weight = weight.to(torch.get_autocast_dtype(kind))
        return Logits(states, weight, bias)
