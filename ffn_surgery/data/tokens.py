"""Turn a source of text into streams of token ids: some to fit on and one held out."""

from array import array
from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor

from ffn_surgery.config import DataOptions
from ffn_surgery.data.deck import Card, Deal, Deck
from ffn_surgery.data.passages import passages
from ffn_surgery.data.sample import LARGEST_HELD_OUT_SHARE
from ffn_surgery.data.sources import no_text
from ffn_surgery.progress import log

Encode = Callable[[list[str]], list[list[int]]]

# Tokens of one document are alike, so windows are picked from a stream several times too long.
_SURPLUS, _LARGEST_SURPLUS = 7, 3_000_000
_TEXTS_AT_ONCE = 64


class TokenReader:
    """`train` has the tokens that `deal` wants first, and a surplus if no more are to follow.

    `taken` is the place in the deck from which `more` goes on.
    """

    def __init__(
        self, documents: Iterable[str], options: DataOptions, encode: Encode, deal: Deal
    ) -> None:
        self._encode, self._team, held_out_tokens = encode, deal.team, deal.held_out_tokens
        surplus = min(_SURPLUS * deal.tokens, _LARGEST_SURPLUS) * (deal.tokens == options.tokens)
        extra = surplus + held_out_tokens
        texts = (passage for document in documents for passage in passages(document))
        cards = (Card(text, text.encode(), len(text), text.encode()) for text in texts)
        self.deck: Deck[str] = Deck(cards, options, deal, options.tokens + extra)

        encoded, self.taken = self._leading(self.deck.items, 0, deal.tokens + extra)
        if not encoded:
            raise no_text(options.data or "")
        available = sum(map(len, encoded.values()))
        if available < deal.tokens + extra:
            held_out_tokens = min(held_out_tokens, int(available * LARGEST_HELD_OUT_SHARE))
        self._reserved, _ = self._leading(
            lambda start, most: self.deck.reserve[start : start + most], 0, held_out_tokens
        )
        held_out = _joined(self._reserved.values())
        train = _joined(ids for passage, ids in encoded.items() if passage not in self._reserved)
        self.train = torch.cat([train, held_out[held_out_tokens:]])
        self.held_out = held_out[:held_out_tokens]
        if len(self.train) < deal.tokens:
            log(f"The data gives {len(self.train):,} of the {options.tokens:,} tokens asked for.")

    def more(self, start: int, tokens: int) -> tuple[Tensor, int]:
        """At least this many tokens, unless the deck ends, and the place to go on from."""
        encoded, taken = self._leading(self.deck.items, start, tokens, self._reserved)
        return _joined(encoded.values()), taken

    def _leading(
        self,
        fetch: Callable[[int, int], list[str]],
        place: int,
        tokens: int,
        left_out: Container[str] = (),
    ) -> tuple[dict[str, array], int]:
        """The fewest passages from this place on that give this many tokens, and where they end."""

        def encode(texts: list[str]) -> list[array]:
            return [array("q", ids) for ids in self._encode(texts)]

        encoded: dict[str, array] = {}
        while tokens > 0 and (texts := fetch(place, _TEXTS_AT_ONCE * self._team.size)):
            groups = [texts[i : i + _TEXTS_AT_ONCE] for i in range(0, len(texts), _TEXTS_AT_ONCE)]
            pieces = (ids for group in self._team.map(encode, groups) for ids in group)
            for text, ids in zip(texts, pieces, strict=True):
                if tokens <= 0:
                    break
                place += 1
                if text not in left_out and text not in encoded:
                    encoded[text] = ids
                    tokens -= len(ids)
        return encoded, place


def _joined(pieces: Iterable[array]) -> Tensor:
    joined = array("q", b"".join(pieces))
    return torch.frombuffer(joined, dtype=torch.long) if joined else torch.zeros(0).long()


def distinct_contexts(stream: Tensor) -> int:
    """How many different runs of three tokens there are: the size, with repetition removed."""
    base = 1 << 21
    return len(((stream[:-2] * base + stream[1:-1]) * base + stream[2:]).unique())
