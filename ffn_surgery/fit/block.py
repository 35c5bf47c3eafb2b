"""Fit one SwiGLU block to one MLP: inherit, select, solve, refine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ffn_surgery.fit.balance import balanced, thinned
from ffn_surgery.fit.caution import OPEN_ENDED, Caution
from ffn_surgery.fit.inherit import inherit
from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows, metric_root, relative_error
from ffn_surgery.fit.refine import refine
from ffn_surgery.fit.select import select
from ffn_surgery.fit.solve import NormalEquations
from ffn_surgery.modeling_swiglu import GATES, SwiGLU
from ffn_surgery.progress import Advance
from ffn_surgery.scratch import IN_MEMORY, Scratch

_VALIDATION_SHARE = 0.05
_LEAST_BOLDNESS = 0.25
# Enough to rank the units and start the down projection. Refinement uses every row.
SOLVE_ROWS_PER_UNIT = 12


@dataclass(frozen=True)
class Recipe:
    """Given a `budget`, the tokens that were read, the rows are first balanced up to that many."""

    width: int
    epochs: float
    gate: str = "swiglu"
    caution: Caution = OPEN_ENDED
    budget: int = 0


@dataclass(frozen=True)
class Fitted:
    """`ungated_error` is the refined block's, with up frozen at its mean."""

    block: SwiGLU
    solved_error: float
    refined_error: float
    ungated_error: float


@torch.no_grad()
def fit_block(
    mlp: MLP,
    rows: Rows,
    metric: Tensor,
    leverage: Tensor,
    recipe: Recipe,
    generator: torch.Generator,
    scratch: Scratch = IN_MEMORY,
    advance: Advance = lambda share: None,
) -> Fitted:
    """`metric` is (d, d) and says which output errors matter. `advance` sums to 1.

    `leverage` says for each unit how much more than that its output matters when it fires.
    """
    device, caution = mlp.first.device, recipe.caution
    # Neighbouring rows are alike, so the validation rows are one run, not a random draw.
    split = len(rows) - max(1, min(CHUNK_ROWS, int(len(rows) * _VALIDATION_SHARE)))
    train, validation = rows[:split], rows[split:].to(device)
    if recipe.budget:
        train = thinned(train, caution.most_rows_per_unit * len(mlp.first), generator, scratch)
        train = balanced(mlp, train, recipe.budget, generator, scratch)
    root = metric_root(metric.to(device), caution.metric_damping)

    start = solved_block(mlp, train, root, leverage.to(device), recipe, generator, scratch)
    # A block that lost few units starts near its optimum, so its steps are smaller.
    lost = 1 - recipe.width / len(mlp.first)
    boldness = caution.boldness * min(1.0, 3 * lost + _LEAST_BOLDNESS**2) ** 0.5
    damping = caution.unseen_activity
    block = refine(
        start,
        train,
        validation,
        root,
        recipe.epochs,
        boldness,
        damping,
        generator,
        scratch,
        advance,
    )
    mean_up = validation.mean(block.gated.up_proj(validation.inputs))

    def ungated(x: Tensor) -> Tensor:
        return block.down_proj(GATES[recipe.gate](block.gated.gate_proj(x)) * mean_up)

    errors = (relative_error(each, validation, root) for each in (start, block, ungated))
    return Fitted(block.requires_grad_(False), *errors)


def solved_block(
    mlp: MLP,
    train: Rows,
    root: Tensor,
    leverage: Tensor,
    recipe: Recipe,
    generator: torch.Generator,
    scratch: Scratch = IN_MEMORY,
) -> SwiGLU:
    """Steps 1 to 3."""
    features, hidden = mlp.second.shape
    bias, down_bias = mlp.first_bias is not None, mlp.second_bias is not None
    few = train.sample(max(CHUNK_ROWS, 2 * features), generator, scratch).to(root.device)
    units = inherit(mlp, few, recipe.gate)
    # With less of a prior, the solve needs more rows.
    solve_rows = SOLVE_ROWS_PER_UNIT * hidden * (2 if recipe.budget else 1)
    sample = train.sample(max(2 * CHUNK_ROWS, solve_rows), generator, scratch)
    equations = NormalEquations.gather(units, sample, mlp.second, down_bias, recipe.caution)
    kept = select(equations, root, recipe.width, leverage)
    down_weight, down_offset = equations.solve(kept)

    state = {f"gated.{name}": value[kept] for name, value in units.state_dict().items()}
    state["down_proj.weight"] = down_weight.contiguous()
    if down_bias:
        state["down_proj.bias"] = down_offset
    block = SwiGLU(features, recipe.width, bias, down_bias, recipe.gate, device="meta")
    block.load_state_dict(state, assign=True)
    return block
