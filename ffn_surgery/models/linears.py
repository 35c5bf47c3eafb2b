"""One view of the two kinds of linear layer: nn.Linear, and GPT-2's transposed Conv1D."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    """Some routers subclass nn.Linear and return more than a product; their names say so."""
    kind = type(module)
    plain = kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__.endswith("Linear")
    return isinstance(module, nn.Linear | Conv1D) and plain and not list(module.children())


def is_one_by_one(module: nn.Module) -> bool:
    """A convolution that works on each position alone, as a linear layer does."""
    return (
        isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and set(module.kernel_size) == {1}
        and not list(module.children())
    )


def weight_of(linear: nn.Module) -> Tensor:
    """The (out, in) matrix."""
    weight = linear.get_parameter("weight")
    return weight.T if isinstance(linear, Conv1D) else weight


def bias_of(linear: nn.Module) -> Tensor | None:
    return getattr(linear, "bias", None)


def word_table(model: Any) -> Tensor | None:
    with suppress(NotImplementedError, AttributeError):
        if isinstance(table := model.get_input_embeddings(), nn.Embedding):
            return table.weight
    return None
