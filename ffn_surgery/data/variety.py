"""Spend the tokens on text that is unlike the text already chosen.

The units that conversion drops are those that seldom fire, and rare words are what shows which of
them matter. Each choice is among a few random candidates, so odd text cannot take over.
"""

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ffn_surgery.data.selection import Drawn
from ffn_surgery.data.tokens import Encode

type Ids = Sequence[int]

_CANDIDATES, _TEXTS_AT_ONCE = 64, 256
# Otherwise a row of one rare word would always win.
_ROW_COST = 3


class Variety:
    def __init__(self) -> None:
        self._texts_with: Counter[int] = Counter()

    def novelty(self, ids: Ids) -> float:
        """For each token spent."""
        return sum(1 / (1 + self._texts_with[each]) for each in set(ids)) / (len(ids) + _ROW_COST)

    def add(self, ids: Ids) -> None:
        self._texts_with.update(set(ids))


def varied_first(texts: Sequence[Ids], tokens: int) -> list[int]:
    """An order for `texts`, which come shuffled, that starts with a varied choice of `tokens`."""
    share = tokens / max(1, sum(map(len, texts)))
    if share >= 1:
        return list(range(len(texts)))
    variety, owed = Variety(), 0.0
    chosen: list[int] = []
    others: list[int] = []
    for start in range(0, len(texts), _CANDIDATES):
        group = range(start, min(start + _CANDIDATES, len(texts)))
        owed += share * sum(len(texts[index]) for index in group)
        for index in sorted(group, key=lambda index: -variety.novelty(texts[index])):
            if owed > 0:
                chosen.append(index)
                variety.add(texts[index])
                owed -= len(texts[index])
            else:
                others.append(index)
    return chosen + others


def varied_rows(pool: list[Drawn], columns: list[str], encode: Encode, tokens: int) -> list[Drawn]:
    """`pool` in the order of `varied_first`, by the text of these columns."""

    def words(cell: Any) -> list[Any]:
        return cell if isinstance(cell, list) else str(cell or "").split()

    texts = [" ".join(str(w) for name in columns for w in words(row.get(name))) for _, row in pool]
    ids: list[Ids] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        ids += (array("i", each) for each in encode(texts[start : start + _TEXTS_AT_ONCE]))
    return [pool[index] for index in varied_first(ids, tokens)]
