"""Steps 2 and 3: choose the units to keep, and solve the down projection in closed form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ffn_surgery.fit.problem import Rows
from ffn_surgery.recipe import RECIPE, Regularization

_ROUNDING = 1e-8
_BAND = 512


def ridge_for(gram: Tensor, share: float) -> float:
    """A share of the mean diagonal. It is never zero, so every system has one solution."""
    return share * float(gram.diagonal().mean()) or 1.0


@dataclass(frozen=True)
class NormalEquations:
    """`gram @ W = cross` for W of (units, d), in float64. A ridge pulls W to the `prior`."""

    gram: Tensor
    cross: Tensor
    unit_mean: Tensor
    target_mean: Tensor
    prior: Tensor
    rows: int
    regularization: Regularization

    @classmethod
    def gather(
        cls,
        units: Callable[[Tensor], Tensor],
        rows: Rows,
        prior: Tensor,
        intercept: bool,
        regularization: Regularization = RECIPE.open_ended,
    ) -> Self:
        """`prior` is the original second matrix, (d, units)."""
        features, hidden = prior.shape
        gram = prior.new_zeros(hidden, hidden, dtype=torch.float64)
        cross, unit_sum = gram.new_zeros(hidden, features), gram.new_zeros(hidden)
        # Summing about a rough mean keeps float32 products from cancelling when centred.
        head = next(rows.chunks(prior.device))
        shift = head.mean(units(head.inputs)) * intercept
        target_mean = rows.mean(rows.targets).to(shift) * intercept
        for chunk in rows.chunks(prior.device):
            scale = chunk.weights.sqrt()[:, None]
            scaled = units(chunk.inputs).sub_(shift).mul_(scale)
            # The matrix is symmetric, so only bands of its upper half are computed.
            for i in range(0, hidden, _BAND):
                gram[i : i + _BAND, i:] += scaled[:, i : i + _BAND].T @ scaled[:, i:]
            cross += scaled.T @ ((chunk.targets - target_mean) * scale)
            unit_sum += (scaled * scale).sum(0)
        gram.triu_().add_(gram.triu(1).T)
        offset = unit_sum / rows.weights.sum() * intercept
        gram.addr_(unit_sum, offset, alpha=-1)
        # If the rows are all alike, what is left is rounding error. This outweighs it.
        gram.diagonal().add_(_ROUNDING * rows.weights.sum() * shift.square().mean())
        means = shift + offset, target_mean.double()
        return cls(gram, cross, *means, prior.T, len(rows), regularization)

    def with_ridge(self, share: float = 0.0) -> tuple[Tensor, Tensor]:
        """(gram, cross), pulled towards the prior by `share` more than so few rows need."""
        share += self.regularization.prior_share + self.regularization.prior_rows / self.rows
        ridge = ridge_for(self.gram, share)
        gram = self.gram.clone()
        gram.diagonal().add_(ridge)
        return gram, self.cross + ridge * self.prior

    def solve(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The weight (d, kept) and the bias (d,) of the best down projection from these units."""
        gram, cross = self.with_ridge()
        gram = gram[kept[:, None], kept]
        weight = torch.linalg.solve(gram, cross[kept]).T
        return weight.float(), (self.target_mean - weight @ self.unit_mean[kept]).float()


class Selection(NamedTuple):
    """`unit_costs` has the rise in error for each unit dropped, and for any `further` ones."""

    kept: Tensor
    unit_costs: Tensor


def select(
    equations: NormalEquations, root: Tensor, width: int, leverage: Tensor, further: int = 0
) -> Selection:
    """`width` units by optimal brain surgeon, in order. `root` is of the output's metric."""
    gram, cross = equations.with_ridge(equations.regularization.unseen_activity)
    gram = torch.linalg.cholesky(gram)
    inverse = torch.cholesky_inverse(gram)
    del gram
    factors = leverage**equations.regularization.leverage_power
    solution = inverse @ cross @ root.double()
    alive = torch.ones(len(inverse), dtype=torch.bool, device=inverse.device)
    step = max(1, min(RECIPE.units_dropped_at_once, len(inverse) // 64))
    costs = [solution.new_zeros(0)]

    def drop(count: int) -> None:
        for surplus in range(count, 0, -step):
            # The rise in error if a unit goes and all the others are fitted again.
            cost = factors * solution.norm(dim=1).square() / inverse.diagonal()
            cost.masked_fill_(~alive, torch.inf)
            least, dropped = cost.topk(min(step, surplus), largest=False)
            handover = torch.linalg.solve(inverse[dropped][:, dropped], inverse[dropped]).T
            solution.addmm_(handover, solution[dropped], alpha=-1)
            inverse.addmm_(handover, inverse[dropped], alpha=-1)
            alive[dropped] = False
            costs.append(least)

    drop(len(inverse) - width)
    kept = alive.nonzero()[:, 0]
    drop(further)
    return Selection(kept, torch.cat(costs).float().cpu())
