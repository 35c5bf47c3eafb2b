"""Cut a stream of token ids into batches of windows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def windows(
    stream: Tensor, max_length: int, batch_tokens: int, opening: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """(ids, mask) pairs. Every window starts with `opening`, and only the last one is padded.

    Half of the tokens go into long windows, to cover every position. The other half go into
    short ones, because the first positions behave unlike the rest and need examples too.
    """
    start = torch.tensor(opening, dtype=torch.long)
    used = {min(max_length, max(16, max_length // 8)): 0, max_length: 0}
    while len(stream):
        length = min(used, key=used.__getitem__)
        body = length - len(start)
        size = max(1, batch_tokens // length) * body
        rows = [torch.cat([start, row]) for row in stream[:size].split(body)]
        masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
        yield pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)
        used[length] += size
        stream = stream[size:]
