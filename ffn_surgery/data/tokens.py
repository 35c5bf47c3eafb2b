"""Turn a source of text into two streams of token ids: one to fit on and one held out."""

from array import array
from collections.abc import Callable, Iterable
from itertools import islice

import torch
from torch import Tensor

from ffn_surgery.config import DataOptions
from ffn_surgery.data.passages import passages
from ffn_surgery.data.sample import (
    CHARACTERS_PER_TOKEN,
    HUB_CHARACTERS,
    LARGEST_HELD_OUT_SHARE,
    Sample,
)
from ffn_surgery.data.sources import is_local, no_text
from ffn_surgery.progress import log

Encode = Callable[[list[str]], list[list[int]]]

# Tokens of one document are alike, so windows are picked from a stream several times too long.
_SURPLUS, _LARGEST_SURPLUS = 7, 3_000_000


def read_tokens(
    documents: Iterable[str],
    options: DataOptions,
    encode: Encode,
    purpose: str,
    held_out_tokens: int,
) -> tuple[Tensor, Tensor]:
    """(train, held out), where train may be longer than `options.tokens`.

    Which text is held out depends on neither the seed nor the purpose, so text that `convert`
    fitted on cannot later flatter a model in `recover`.
    """
    source = options.data or ""
    surplus = min(_SURPLUS * options.tokens, _LARGEST_SURPLUS)
    wanted = options.tokens + surplus + held_out_tokens
    reserve: Sample[str] = Sample("held out", held_out_tokens * CHARACTERS_PER_TOKEN)
    pool: Sample[str] = Sample(f"{purpose} {options.seed}", wanted * CHARACTERS_PER_TOKEN)
    unread = float("inf") if is_local(source) else HUB_CHARACTERS + wanted * CHARACTERS_PER_TOKEN
    for document in documents:
        for passage in passages(document):
            for sample in (reserve, pool):
                sample.offer(passage, passage.encode(), len(passage))
        if (unread := unread - len(document)) <= 0:
            break

    encoded = _encode(pool, encode, wanted)
    if not encoded:
        raise no_text(source)
    available = sum(map(len, encoded.values()))
    if available < wanted:
        held_out_tokens = min(held_out_tokens, int(available * LARGEST_HELD_OUT_SHARE))
    reserved = _encode(reserve, encode, held_out_tokens)
    held_out = _joined(reserved.values())
    train = _joined(ids for passage, ids in encoded.items() if passage not in reserved)
    train = torch.cat([train, held_out[held_out_tokens:]])
    if len(train) < options.tokens:
        log(f"The data gives {len(train):,} of the {options.tokens:,} tokens asked for.")
    return train, held_out[:held_out_tokens]


def _encode(sample: Iterable[str], encode: Encode, tokens: int) -> dict[str, array]:
    """The fewest leading passages that give this many tokens."""
    encoded: dict[str, array] = {}
    remaining = iter(sample)
    while tokens > 0 and (texts := list(islice(remaining, 64))):
        for text, ids in zip(texts, encode(texts), strict=True):
            if tokens > 0:
                encoded[text] = array("q", ids)
                tokens -= len(ids)
    return encoded


def _joined(pieces: Iterable[array]) -> Tensor:
    joined = array("q", b"".join(pieces))
    return torch.frombuffer(joined, dtype=torch.long) if joined else torch.zeros(0).long()


def distinct_contexts(stream: Tensor) -> int:
    """How many different runs of three tokens there are: the size, with repetition removed."""
    base = 1 << 21
    return len(((stream[:-2] * base + stream[1:-1]) * base + stream[2:]).unique())
