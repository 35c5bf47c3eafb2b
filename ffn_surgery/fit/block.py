"""Fit one SwiGLU block to one MLP: inherit, select, solve, refine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ffn_surgery.fit.balance import balanced, thinned
from ffn_surgery.fit.inherit import inherit
from ffn_surgery.fit.problem import CHUNK_ROWS, MLP, Rows, metric_root, relative_error
from ffn_surgery.fit.refine import refine
from ffn_surgery.fit.select import select
from ffn_surgery.fit.solve import OPEN_ENDED, Caution, NormalEquations
from ffn_surgery.modeling_swiglu import SwiGLU
from ffn_surgery.progress import Advance

_VALIDATION_SHARE = 0.05
# Enough to rank the units and start the down projection. Refinement uses every row.
_SOLVE_ROWS_PER_UNIT = 12


@dataclass(frozen=True)
class Fitted:
    block: SwiGLU
    solved_error: float
    refined_error: float


@torch.no_grad()
def fit_block(
    mlp: MLP,
    rows: Rows,
    metric: Tensor,
    width: int,
    epochs: float,
    generator: torch.Generator,
    advance: Advance = lambda share: None,
    caution: Caution = OPEN_ENDED,
    budget: int = 0,
) -> Fitted:
    """`metric` is (d, d) and says which output errors matter. `advance` sums to 1.

    Given a `budget`, the tokens that were read, the rows are first balanced up to that many.
    """
    # Neighbouring rows are alike, so the validation rows are one run, not a random draw.
    split = len(rows) - max(1, min(CHUNK_ROWS, int(len(rows) * _VALIDATION_SHARE)))
    train, validation = rows[:split], rows[split:]
    if budget:
        train = thinned(train, caution.most_rows_per_unit * len(mlp.first), generator)
        train = balanced(mlp, train, budget, generator)
    root = metric_root(metric)
    features, hidden = mlp.second.shape
    bias, down_bias = mlp.first_bias is not None, mlp.second_bias is not None

    # With less of a prior, the solve needs more rows.
    solve_rows = _SOLVE_ROWS_PER_UNIT * hidden * (2 if budget else 1)
    sample = train.sample(max(2 * CHUNK_ROWS, solve_rows), generator)
    units = inherit(mlp, sample[: max(CHUNK_ROWS, 4 * features)])
    equations = NormalEquations.gather(units, sample, mlp.second, down_bias, caution)
    kept = select(equations, root, width)
    down_weight, down_offset = equations.solve(kept)

    state = {f"gated.{name}": value[kept] for name, value in units.state_dict().items()}
    state["down_proj.weight"] = down_weight.contiguous()
    if down_bias:
        state["down_proj.bias"] = down_offset
    block = SwiGLU(features, width, bias, down_bias, device="meta")
    block.load_state_dict(state, assign=True)

    solved_error = relative_error(block, validation, root)
    block = refine(block, train, validation, root, epochs, generator, advance)
    return Fitted(
        block.requires_grad_(False), solved_error, relative_error(block, validation, root)
    )
