"""One view of the two kinds of linear layer: nn.Linear, and GPT-2's transposed Conv1D."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D) and not any(module.children())


def weight_of(linear: nn.Module) -> Tensor:
    """The (out, in) matrix."""
    weight = linear.get_parameter("weight")
    return weight.T if isinstance(linear, Conv1D) else weight


def bias_of(linear: nn.Module) -> Tensor | None:
    return getattr(linear, "bias", None)
