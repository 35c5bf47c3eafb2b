"""Step 2: choose the units to keep, by backward elimination (optimal brain surgeon)."""

import torch
from torch import Tensor

from ffn_surgery.fit.solve import NormalEquations
from ffn_surgery.recipe import RECIPE


def select(equations: NormalEquations, root: Tensor, width: int, leverage: Tensor) -> Tensor:
    """The indices of `width` units, in order. `root` is the root of the output's metric."""
    gram, cross = equations.with_ridge(equations.regularization.unseen_activity)
    gram = torch.linalg.cholesky(gram)
    inverse = torch.cholesky_inverse(gram)
    del gram
    factors = leverage**equations.regularization.leverage_power
    solution = inverse @ cross @ root.double()
    alive = torch.ones(len(inverse), dtype=torch.bool, device=inverse.device)
    step = max(1, min(RECIPE.units_dropped_at_once, len(inverse) // 64))
    for surplus in range(len(inverse) - width, 0, -step):
        # The rise in error if a unit goes and all the others are fitted again.
        cost = factors * solution.norm(dim=1).square() / inverse.diagonal()
        cost.masked_fill_(~alive, torch.inf)
        dropped = cost.topk(min(step, surplus), largest=False).indices
        handover = torch.linalg.solve(inverse[dropped][:, dropped], inverse[dropped]).T
        solution.addmm_(handover, solution[dropped], alpha=-1)
        inverse.addmm_(handover, inverse[dropped], alpha=-1)
        alive[dropped] = False
    return alive.nonzero()[:, 0]
