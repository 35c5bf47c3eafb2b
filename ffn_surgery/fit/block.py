"""Fit one SwiGLU block to one MLP: inherit, select, solve, refine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ffn_surgery.fit.balance import balanced, thinned
from ffn_surgery.fit.inherit import inherit
from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows, metric_root, relative_error
from ffn_surgery.fit.refine import refine
from ffn_surgery.fit.solve import NormalEquations, select
from ffn_surgery.modeling_swiglu import GATES, SwiGLU
from ffn_surgery.recipe import RECIPE, Regularization
from ffn_surgery.runtime.progress import Advance

ERRORS = "solved_error", "refined_error", "ungated_error"


@dataclass(frozen=True)
class Settings:
    """Given a `budget`, the tokens that were read, the rows are first balanced up to that many.

    Units are costed down to the `narrowest` share of the width.
    """

    width: int
    epochs: float
    gate: str = "swiglu"
    regularization: Regularization = RECIPE.open_ended
    budget: int = 0
    narrowest: float = 1.0


@dataclass(frozen=True)
class Fitted:
    """`unit_costs` are the selection's. `ungated_error` is with up frozen at its mean."""

    block: SwiGLU
    unit_costs: Tensor
    solved_error: float
    refined_error: float
    ungated_error: float


@torch.no_grad()
def fit_block(
    mlp: MLP,
    rows: Rows,
    metric: Tensor,
    leverage: Tensor,
    settings: Settings,
    generator: torch.Generator,
    advance: Advance = lambda share: None,
) -> Fitted:
    """`metric` is (d, d) and says which output errors matter. `advance` sums to 1.

    `leverage` says for each unit how much more than that its output matters when it fires.
    """
    device, regularization = mlp.first.device, settings.regularization
    # Neighbouring rows are alike, so the validation rows are one run, not a random draw.
    split = len(rows) - max(1, min(CHUNK_ROWS, int(len(rows) * RECIPE.validation_share)))
    train, validation = rows[:split], rows[split:].to(device)
    if settings.budget:
        if most := regularization.most_rows_per_unit:
            train = thinned(train, most * len(mlp.first), generator)
        train = balanced(mlp, train, settings.budget, generator)
    root = metric_root(metric.to(device), regularization.metric_damping)

    start, unit_costs = solved_block(mlp, train, root, leverage.to(device), settings, generator)
    lost = 1 - settings.width / len(mlp.first)
    rate_scale = regularization.rate_scale * min(1.0, 3 * lost + RECIPE.least_rate_scale**2) ** 0.5
    pace = settings.epochs, rate_scale, regularization.unseen_activity
    block = refine(start, train, validation, root, *pace, generator, advance)
    mean_up = validation.mean(block.gated.up_proj(validation.inputs))

    def ungated(x: Tensor) -> Tensor:
        return block.down_proj(GATES[settings.gate](block.gated.gate_proj(x)) * mean_up)

    errors = (relative_error(each, validation, root) for each in (start, block, ungated))
    return Fitted(block.requires_grad_(False), unit_costs, *errors)


def solved_block(
    mlp: MLP,
    train: Rows,
    root: Tensor,
    leverage: Tensor,
    settings: Settings,
    generator: torch.Generator,
) -> tuple[SwiGLU, Tensor]:
    """Steps 1 to 3, and what each dropped unit cost."""
    features, hidden = mlp.second.shape
    bias, down_bias = mlp.first_bias is not None, mlp.second_bias is not None
    few = train.sample(max(CHUNK_ROWS, 2 * features), generator).to(root.device)
    units = inherit(mlp, few, settings.gate)
    # With less of a prior, the solve needs more rows.
    solve_rows = RECIPE.solve_rows_per_unit * hidden * (2 if settings.budget else 1)
    sample = train.sample(max(2 * CHUNK_ROWS, solve_rows), generator)
    equations = NormalEquations.gather(
        units, sample, mlp.second, down_bias, settings.regularization
    )
    further = int((1 - settings.narrowest) * settings.width)
    kept, unit_costs = select(equations, root, settings.width, leverage, further)
    down_weight, down_offset = equations.solve(kept)

    state = {f"gated.{name}": value[kept] for name, value in units.state_dict().items()}
    state["down_proj.weight"] = down_weight.contiguous()
    if down_bias:
        state["down_proj.bias"] = down_offset
    block = SwiGLU(features, settings.width, bias, down_bias, settings.gate, device="meta")
    block.load_state_dict(state, assign=True)
    return block, unit_costs
