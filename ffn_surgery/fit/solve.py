"""Step 3: the down projection in closed form, with a ridge towards the original weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ffn_surgery.fit.problem import Rows

_ROUNDING = 1e-8


@dataclass(frozen=True)
class Caution:
    """How far the original weights are trusted over the data.

    They count for about `prior_rows` rows, so with few rows they decide. And a unit that is silent
    on the data may fire elsewhere, so in selection every unit is credited with `unseen_activity`
    times the mean activity, which protects those with large outputs.
    """

    prior_rows: int
    unseen_activity: float
    # Beyond this many rows a unit, light rows are thinned out.
    most_rows_per_unit: float = float("inf")


# A language model meets text unlike any sample. A model with one job is calibrated on that job.
OPEN_ENDED = Caution(prior_rows=500, unseen_activity=0.2)
ONE_JOB = Caution(prior_rows=100, unseen_activity=0.0)
# A few hundred pictures show few of the things that a model knows, in patches that are much alike.
PICTURES = Caution(prior_rows=100, unseen_activity=0.05, most_rows_per_unit=15)


def ridge_for(gram: Tensor, share: float) -> float:
    """A share of the mean diagonal. It is never zero, so every system has one solution."""
    return share * float(gram.diagonal().mean()) or 1.0


@dataclass(frozen=True)
class NormalEquations:
    """`gram @ W = cross` for W of (units, d), in float64. `prior` is the original W."""

    gram: Tensor
    cross: Tensor
    unit_mean: Tensor
    target_mean: Tensor
    prior: Tensor
    rows: int
    caution: Caution

    @classmethod
    def gather(
        cls,
        units: Callable[[Tensor], Tensor],
        rows: Rows,
        prior: Tensor,
        intercept: bool,
        caution: Caution = OPEN_ENDED,
    ) -> Self:
        """`prior` is the original second matrix, (d, units)."""
        features, hidden = prior.shape
        gram = prior.new_zeros(hidden, hidden, dtype=torch.float64)
        cross, unit_sum = gram.new_zeros(hidden, features), gram.new_zeros(hidden)
        # Summing about a rough mean keeps float32 products from cancelling when centred.
        head = next(rows.chunks())
        shift = head.mean(units(head.inputs)) * intercept
        target_mean = rows.mean(rows.targets) * intercept
        for chunk in rows.chunks():
            scale = chunk.weights.sqrt()[:, None]
            scaled = units(chunk.inputs).sub_(shift).mul_(scale)
            gram += scaled.T @ scaled
            cross += scaled.T @ ((chunk.targets - target_mean) * scale)
            unit_sum += (scaled * scale).sum(0)
        offset = unit_sum / rows.weights.sum() * intercept
        gram -= torch.outer(unit_sum, offset)
        # If the rows are all alike, what is left is rounding error. This outweighs it.
        gram.diagonal().add_(_ROUNDING * rows.weights.sum() * shift.square().mean())
        return cls(gram, cross, shift + offset, target_mean.double(), prior.T, len(rows), caution)

    def with_ridge(self, share: float = 0.0) -> tuple[Tensor, Tensor]:
        """(gram, cross), pulled towards the prior by `share` more than so few rows need."""
        ridge = ridge_for(self.gram, share + self.caution.prior_rows / self.rows)
        gram = self.gram.clone()
        gram.diagonal().add_(ridge)
        return gram, self.cross + ridge * self.prior

    def solve(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The weight (d, kept) and the bias (d,) of the best down projection from these units."""
        gram, cross = self.with_ridge()
        weight = torch.linalg.solve(gram[kept][:, kept], cross[kept]).T
        return weight.float(), (self.target_mean - weight @ self.unit_mean[kept]).float()
