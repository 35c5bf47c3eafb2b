"""A metric as numbers for each example, so that it can be resampled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_RESAMPLES = 1000
_NEIGHBOURS = 10
_MOST_VECTORS, _QUERIES_AT_ONCE = 5000, 256


@dataclass(frozen=True)
class Statistic:
    """`reduce` gives the metric from any choice of the `rows`, of (examples, k)."""

    rows: np.ndarray
    reduce: Callable[[np.ndarray], float]

    @property
    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.reduce(self.rows))

    def interval(self) -> tuple[float, float] | None:
        """The 95% percentile bootstrap. One example gives none."""
        if len(self.rows) < 2:
            return None
        rng, count = np.random.default_rng(0), len(self.rows)
        with np.errstate(all="ignore"):
            draws = [
                self.reduce(self.rows[rng.integers(count, size=count)]) for _ in range(_RESAMPLES)
            ]
        if not (finite := [draw for draw in draws if np.isfinite(draw)]):
            return None
        low, high = np.quantile(finite, [0.025, 0.975])
        return float(low), float(high)

    def minus(self, other: "Statistic") -> "Statistic":
        """The difference on the same examples, whose interval is much the narrower."""
        return self._paired(other, np.subtract)

    def over(self, other: "Statistic") -> "Statistic":
        return self._paired(other, np.divide)

    def _paired(self, other: "Statistic", combine: Callable[[float, float], Any]) -> "Statistic":
        split = self.rows.shape[1]
        return Statistic(
            np.hstack([self.rows, other.rows]),
            lambda rows: combine(self.reduce(rows[:, :split]), other.reduce(rows[:, split:])),
        )


type Statistics = dict[str, Statistic]


def table(rows: Any) -> np.ndarray:
    return np.asarray(rows, dtype=np.float64).reshape(len(rows), -1)


def mean(values: Any) -> Statistic:
    return Statistic(table(values), lambda rows: rows.mean())


def total(values: Any) -> Statistic:
    return Statistic(table(values), lambda rows: rows.sum())


def ratio(pairs: Any) -> Statistic:
    """The sum of each pair's first over the sum of its second."""
    return Statistic(table(pairs), lambda rows: rows[:, 0].sum() / rows[:, 1].sum())


def kappa(pairs: Any) -> Statistic:
    """Cohen's, of (answer, label) pairs: 0 for answers that ignore the input, and 1 at best."""

    def reduce(rows: np.ndarray) -> float:
        answers, labels = rows.astype(int).T
        shares = [np.bincount(each, minlength=classes) / len(rows) for each in (answers, labels)]
        return above_chance((answers == labels).mean(), shares[0] @ shares[1])

    classes = 1 + int(np.max(pairs))
    return Statistic(table(pairs), reduce)


def above_chance(accuracy: float, chance: float) -> float:
    return 1.0 if accuracy == 1 else (accuracy - chance) / (1 - chance)


def spearman(first: Sequence[float], second: Sequence[float]) -> Statistic:
    from scipy.stats import rankdata

    return Statistic(
        table([first, second]).T, lambda rows: np.corrcoef(rankdata(rows, axis=0).T)[0, 1]
    )


def similarities(queries: Sequence[np.ndarray], keys: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(queries[:_MOST_VECTORS]) @ np.stack(keys[:_MOST_VECTORS]).T


def vector_agreement(new: Sequence[np.ndarray], old: Sequence[np.ndarray]) -> Statistics:
    """For unit vectors: their cosine, and the share of each one's nearest neighbours that stay."""
    found = {"cosine": mean([a @ b for a, b in zip(new, old, strict=True)])}
    if len(new) > 2 * _NEIGHBOURS:
        shared = [len({*a} & {*b}) for a, b in zip(_neighbours(new), _neighbours(old), strict=True)]
        found["neighbour_overlap"] = mean(np.divide(shared, _NEIGHBOURS))
    return found


def _neighbours(vectors: Sequence[np.ndarray]) -> Iterator[list[int]]:
    keys = np.stack(vectors[:_MOST_VECTORS])
    for start in range(0, len(keys), _QUERIES_AT_ONCE):
        closeness = keys[start : start + _QUERIES_AT_ONCE] @ keys.T
        np.fill_diagonal(closeness[:, start:], -np.inf)
        yield from np.argpartition(-closeness, _NEIGHBOURS)[:, :_NEIGHBOURS].tolist()
