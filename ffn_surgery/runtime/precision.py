"""How weights are rounded for storage."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Dtypes:
    """What each of a model's weights is stored in: the `usual` dtype, but for the `others`.

    They `are_imposed` if the user chose them, and did not just keep the source's.
    """

    usual: torch.dtype
    others: dict[Tensor, torch.dtype] = field(default_factory=dict)
    are_imposed: bool = False

    def of(self, weight: Tensor) -> torch.dtype:
        return self.others.get(weight, self.usual)

    def assign(self, weight: Tensor, dtype: torch.dtype) -> None:
        if dtype != self.usual:
            self.others[weight] = dtype


@torch.no_grad()
def round_to(module: nn.Module, dtypes: Dtypes) -> None:
    """Give float32 weights the values that they will have once stored."""
    for weight in module.parameters():
        if (dtype := dtypes.of(weight)) != torch.float32:
            weight.copy_(weight.to(dtype))
