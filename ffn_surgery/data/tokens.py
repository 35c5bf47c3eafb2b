"""Turn a source of text into streams of token ids: some to fit on and one held out."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import batched

import torch
from torch import Tensor

from ffn_surgery.config import DataOptions
from ffn_surgery.data.deck import Card, Deal, Deck
from ffn_surgery.data.history import Digests, UsedRows, line_digests
from ffn_surgery.data.left_out import HELD_OUT_EARLIER, REPEAT
from ffn_surgery.data.passages import passages
from ffn_surgery.data.sample import LARGEST_HELD_OUT_SHARE
from ffn_surgery.data.sources import no_text
from ffn_surgery.progress import log

type Encode = Callable[[list[str]], list[list[int]]]

# Tokens of one document are alike, so windows are picked from a stream several times too long.
_SURPLUS, _LARGEST_SURPLUS = 7, 3_000_000
_TEXTS_AT_ONCE = 64


class TokenReader:
    """`train` has the tokens that `deal` wants first, and a surplus if no more are to follow.

    `taken` is the place in the deck from which `more` goes on. If an earlier stage was fitted on
    all that could be held out, it `holds_out_fitted` text.
    """

    def __init__(
        self, documents: Iterable[str], options: DataOptions, encode: Encode, deal: Deal
    ) -> None:
        self._encode, self._team, held_out_tokens = encode, deal.team, deal.held_out_tokens
        surplus = min(_SURPLUS * deal.tokens, _LARGEST_SURPLUS) * (deal.tokens == options.tokens)
        extra = surplus + deal.reserved_tokens
        texts = (passage for document in documents for passage in passages(document))
        cards = (Card(text, text.encode(), len(text), text.encode()) for text in texts)
        self.deck: Deck[str] = Deck(cards, options, deal, options.tokens + extra)
        self._history, self._fingerprint = deal.history, str(self.deck.first_read)

        encoded, self.taken = self._leading(self.deck.items, 0, deal.tokens + extra, str)
        if not encoded:
            raise no_text(options.data or "")
        available = sum(map(len, encoded.values()))
        if available < deal.tokens + extra:
            held_out_tokens = min(held_out_tokens, int(available * LARGEST_HELD_OUT_SHARE))
        rest, straddling = self._hold_out(held_out_tokens)

        parts = {text: self._trainable(text) for text in encoded}
        cut = [part for text, part in parts.items() if part not in ("", text)]
        whole = (ids for text, ids in encoded.items() if parts[text] == text)
        self.train = torch.cat([_joined([*whole, *self._ids(cut)]), rest])
        fitted = [*filter(None, parts.values()), *straddling]
        self.rows = UsedRows(
            Digests(line_digests(fitted)), Digests(line_digests(self._held.values()))
        )
        withheld = sum(parts[text] != text and text not in self._held for text in parts)
        self.skipped = Counter({REPEAT: self.deck.repeats, HELD_OUT_EARLIER: withheld})
        if len(self.train) < deal.tokens:
            log(f"The data gives {len(self.train):,} of the {options.tokens:,} tokens asked for.")

    def more(self, start: int, tokens: int) -> tuple[Tensor, int, UsedRows]:
        """At least this many tokens, unless the deck ends, where to go on from, and the rows."""
        encoded, taken = self._leading(self.deck.items, start, tokens, self._trainable)
        rows = UsedRows(Digests(line_digests(map(self._trainable, encoded))))
        return _joined(encoded.values()), taken, rows

    def _hold_out(self, wanted: int) -> tuple[Tensor, list[str]]:
        """Returns the end of the last passage, which is trained on, and that passage if it has one.

        Of data that an earlier stage read, counts of tokens say what it held out, even within a
        passage. Of other data, its record says which lines it fitted.
        """
        history, fingerprint = self._history, self._fingerprint
        other = history.of_other_data(fingerprint)
        measured, earlier = history.held_out_tokens(fingerprint, wanted)
        size = max(measured, earlier)
        part: Callable[[str], str] = other.unfitted_part
        reserved = self._reserve(size, part)
        self.holds_out_fitted = bool(size and not reserved)
        if self.holds_out_fitted:
            reserved = self._reserve(size, part := str)
        self._held = {text: part(text) for text in reserved}
        stream, last = _joined(reserved.values()), list(self._held.values())[-1:]
        self.held_out = stream[:measured]
        if measured < wanted and history.knows_rows_of(fingerprint):
            further = self._reserve(
                wanted - measured,
                lambda text: "" if text in reserved else history.unfitted_part(text),
            )
            self._held |= {text: history.unfitted_part(text) for text in further}
            self.held_out = torch.cat([self.held_out, _joined(further.values())])[:wanted]
        if len(stream) > size and other.trainable_part(*last) in last:
            return stream[size:], last
        return stream[:0], []

    def _trainable(self, passage: str) -> str:
        other = self._history.of_other_data(self._fingerprint)
        if passage in self._held:
            return "" if self._held[passage] == passage else other.fitted_part(passage)
        # Lines that recur in the same data are not cut out of the passages that share them.
        return other.trainable_part(passage) if self._history.trainable_part(passage) else ""

    def _ids(self, texts: Iterable[str]) -> list[array]:
        def encode(group: tuple[str, ...]) -> list[array]:
            return [array("q", ids) for ids in self._encode(list(group))]

        groups = list(batched(texts, _TEXTS_AT_ONCE))
        return [ids for group in self._team.map(encode, groups) for ids in group]

    def _reserve(self, tokens: int, part: Callable[[str], str]) -> dict[str, array]:
        reserve = self.deck.reserve
        return self._leading(lambda start, most: reserve[start : start + most], 0, tokens, part)[0]

    def _leading(
        self,
        fetch: Callable[[int, int], list[str]],
        place: int,
        tokens: int,
        part: Callable[[str], str],
    ) -> tuple[dict[str, array], int]:
        """The fewest passages from this place on that give this many tokens, and where they end.

        Of each, only a `part` is taken.
        """
        encoded: dict[str, array] = {}
        while tokens > 0 and (texts := fetch(place, _TEXTS_AT_ONCE * self._team.size)):
            parts = list(map(part, texts))
            pieces = iter(self._ids(filter(None, parts)))
            for text, kept in zip(texts, parts, strict=True):
                if tokens <= 0:
                    break
                place += 1
                ids = next(pieces) if kept else array("q")
                if kept and text not in encoded:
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
