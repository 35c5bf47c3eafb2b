"""Cut a stream of token ids into batches of windows."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ffn_surgery.data.batch import NO_TARGET, Batch
from ffn_surgery.data.encoder import Encoder
from ffn_surgery.data.variety import Variety
from ffn_surgery.recipe import RECIPE


def training_windows(task: Encoder, features: int) -> Sequence[tuple[int, float]]:
    """The `short` of `windows`, for a recovery of a model with these many features."""
    is_narrow = task.packs_text and task.length > RECIPE.narrow_model_length * features
    return RECIPE.narrow_model_windows if is_narrow else RECIPE.short_windows


def windows(
    stream: Tensor,
    tokens: int,
    max_length: int,
    batch_tokens: int,
    opening: Sequence[int],
    varied: bool = False,
    short: Sequence[tuple[int, float]] | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """(ids, mask) pairs that hold `tokens` of the stream's tokens, or all if it has fewer.

    The windows are spread evenly over the stream, and each starts with `opening`. If `varied`, each
    is the most novel in its stretch of the stream. `short` has the lengths and shares of those that
    lack the full length, by default the recipe's. Only the last batch can have padding.
    """
    tokens = min(tokens, len(stream))
    start = torch.tensor(opening, dtype=torch.long)
    shares: dict[int, float] = defaultdict(float)
    shorter = RECIPE.short_windows if short is None else short
    # Long windows cover every position.
    for length, share in (*shorter, (max_length, round(1 - sum(share for _, share in shorter), 9))):
        shares[min(length, max_length)] += share
    used: Counter[int] = Counter()
    variety = Variety()

    def window(before: int, size: int) -> Tensor:
        first, end = (count * len(stream) // tokens for count in (before, before + size))
        candidates = stream[first:end].unfold(0, size, max(1, size // 2))
        if not varied:
            return candidates[0]
        variety.add(ids := max(candidates.tolist(), key=variety.novelty))
        return torch.tensor(ids)

    while used.total() < tokens:
        length = min(shares, key=lambda length: used[length] / shares[length])
        rows: list[Tensor] = []
        while len(rows) < max(1, batch_tokens // length) and used.total() < tokens:
            size = min(length - len(start), tokens - used.total())
            rows.append(torch.cat([start, window(used.total(), size)]))
            used[length] += size
        yield padded(rows)


def shuffled(cut: Iterable[tuple[Tensor, Tensor]], salt: str) -> list[tuple[Tensor, Tensor]]:
    """The same windows in batches of the same shapes, so that a batch mixes many documents."""
    rng, batches = random.Random(salt), list(cut)
    rows: dict[int, list[Tensor]] = defaultdict(list)
    for ids, mask in batches:
        rows[ids.shape[1]] += ids if mask.all() else ()
    rng.shuffle(batches)
    for each in rows.values():
        rng.shuffle(each)
    return [
        (torch.stack([rows[ids.shape[1]].pop() for _ in ids]) if mask.all() else ids, mask)
        for ids, mask in batches
    ]


def benchmark_windows(
    stream: Tensor, tokens: int, max_length: int, batch_tokens: int, opening: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The stream cut end to end into full windows, or as many evenly spaced as hold `tokens`."""
    start = torch.tensor(opening, dtype=torch.long)
    pieces = stream.split(min(max_length - len(start), tokens))
    count = len(pieces) if tokens >= len(stream) else math.ceil(tokens / len(pieces[0]))
    rows = [pieces[index * len(pieces) // count] for index in range(count)]
    rows[-1] = rows[-1][: tokens - sum(map(len, rows[:-1]))]
    per_batch = max(1, batch_tokens // len(rows[0]))
    for first in range(0, count, per_batch):
        yield padded([torch.cat([start, row]) for row in rows[first : first + per_batch]])


def window_batches(cut: Iterable[tuple[Tensor, Tensor]]) -> list[Batch]:
    return [window_batch(ids, mask, index) for index, (ids, mask) in enumerate(cut)]


def window_batch(ids: Tensor, mask: Tensor, seed: int = 0) -> Batch:
    """Windows are padded at the end, so a position has a target if the next one is real."""
    targets = ids.roll(-1, 1).masked_fill(~functional.pad(mask[:, 1:], (0, 1)), NO_TARGET)

    def load() -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}

    return Batch(load, len(ids), int(mask.sum()), not mask.all(), mask, targets, seed=seed)


def padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Rows of ids as one matrix with zeros at the ends, and the mask of the real positions."""
    masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)
