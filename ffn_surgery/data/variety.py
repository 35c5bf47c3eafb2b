"""Spend the tokens on text that is unlike the text already chosen.

The units that conversion drops are those that seldom fire, and rare words are what shows which of
them matter. Each choice is among a few random candidates, so odd text cannot take over.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Any

from ffn_surgery.data.files import Row
from ffn_surgery.recipe import RECIPE

type Ids = Sequence[int]


_TEXTS_AT_ONCE = 32


class Variety:
    def __init__(self) -> None:
        self._texts_with: Counter[int] = Counter()

    def novelty(self, ids: Ids) -> float:
        """For each token spent."""
        return sum(1 / (1 + self._texts_with[each]) for each in set(ids)) / (
            len(ids) + RECIPE.variety_row_cost
        )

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
    for start in range(0, len(texts), RECIPE.variety_candidates):
        group = range(start, min(start + RECIPE.variety_candidates, len(texts)))
        owed += share * sum(len(texts[index]) for index in group)
        for index in sorted(group, key=lambda index: -variety.novelty(texts[index])):
            if owed > 0:
                chosen.append(index)
                variety.add(texts[index])
                owed -= len(texts[index])
            else:
                others.append(index)
    return chosen + others


def varied_rows(
    rows: Iterable[Row], columns: list[str], encode: Callable[[list[str]], Any], tokens: int
) -> list[int]:
    """The order of `varied_first`, by the text of these columns."""

    def words(cell: Any) -> list[Any]:
        return cell if isinstance(cell, list) else str(cell or "").split()

    texts = (" ".join(str(w) for name in columns for w in words(row.get(name))) for row in rows)
    groups = (encode([*group]) for group in batched(texts, _TEXTS_AT_ONCE))
    return varied_first([array("i", ids) for group in groups for ids in group], tokens)
