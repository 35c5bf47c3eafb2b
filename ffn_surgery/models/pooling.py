"""What a sentence-transformers folder does to a model's token vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def _weighted_mean(tokens: Tensor) -> Tensor:
    weights = torch.arange(1, tokens.shape[1] + 1).to(tokens)
    return weights @ tokens / weights.sum()


# Each takes (examples, positions, features), without padding.
POOLING: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda tokens: tokens[:, 0],
    "max": lambda tokens: tokens.amax(1),
    "mean": lambda tokens: tokens.mean(1),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(1) / tokens.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens: tokens[:, -1],
}


@dataclass(frozen=True)
class SentenceHead:
    """Pooling and the layers after it. The first `skipped` tokens, a prompt, are not pooled."""

    modes: Sequence[str]
    layers: Sequence[Callable[[Tensor], Tensor]] = ()
    max_length: int | None = None
    prompt: str = ""
    pools_prompt: bool = True

    def __call__(self, tokens: Tensor, skipped: int = 0) -> Tensor:
        vectors = torch.cat([POOLING[mode](tokens[:, skipped:]) for mode in self.modes], -1)
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors
