from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from ffn_surgery.fit import refine
from ffn_surgery.fit.block import Settings, fit_block
from ffn_surgery.fit.coordinates import Coordinates
from ffn_surgery.fit.inherit import inherit
from ffn_surgery.fit.optimizer import rate_factor
from ffn_surgery.fit.problem import MLP, Rows, metric_root, relative_error
from ffn_surgery.fit.solve import NormalEquations, select
from ffn_surgery.modeling_swiglu import SwiGLU
from ffn_surgery.recipe import RECIPE

D, HIDDEN, WIDTH = 16, 48, 32
IDENTITY, ONES = torch.eye(D), torch.ones(HIDDEN)
seeds = pytest.mark.parametrize("seed", range(4))
biases = pytest.mark.parametrize("bias", [True, False])


def problem(seed=0, activation=functional.gelu, bias=True, rows=3000):
    torch.manual_seed(seed)
    first, second = torch.randn(HIDDEN, D) / D**0.5, torch.randn(D, HIDDEN) / HIDDEN**0.5
    offsets = (torch.randn(HIDDEN) / 3, torch.randn(D)) if bias else (None, None)
    mlp = MLP(first, offsets[0], activation, second, offsets[1])
    x = torch.randn(rows, D)
    # Real activations have a nearly constant direction, which a block without biases relies on.
    x[:, 0] = 2 + 0.02 * x[:, 0]
    return mlp, Rows(x, mlp(x), torch.rand(rows) + 0.5)


def fit(mlp, rows, metric=IDENTITY, **recipe):
    recipe = Settings(**{"width": WIDTH, "epochs": 10} | recipe)
    return fit_block(mlp, rows, metric, ONES, recipe, torch.Generator().manual_seed(0))


def equations_for(mlp, rows, intercept=True):
    def units(x):
        return mlp.activation(mlp.preactivation(x))

    return NormalEquations.gather(units, rows, mlp.second, intercept), units(rows.inputs)


@biases
@pytest.mark.parametrize(
    "activation",
    [functional.gelu, functional.relu, functional.silu, lambda z: z.relu().square()],
    ids=["gelu", "relu", "silu", "squared relu"],
)
def test_inherited_units_reproduce_the_mlp(activation, bias):
    mlp, rows = problem(activation=activation, bias=bias)
    inherited = functional.linear(inherit(mlp, rows)(rows.inputs), mlp.second, mlp.second_bias)
    assert (inherited - rows.targets).norm() < 0.03 * rows.targets.norm()


@biases
@pytest.mark.parametrize("activation", [functional.gelu, functional.relu], ids=["gelu", "relu"])
@pytest.mark.parametrize(
    ("gate", "bound"), [("geglu", 0.03), ("reglu", 0.15), ("glu", 0.03), ("bilinear", 0.3)]
)
def test_every_gate_inherits_and_is_refined(gate, bound, activation, bias):
    mlp, rows = problem(activation=activation, bias=bias)
    units = inherit(mlp, rows, gate)(rows.inputs)
    inherited = functional.linear(units, mlp.second, mlp.second_bias)
    assert (inherited - rows.targets).norm() < bound * rows.targets.norm()
    fitted = fit(mlp, rows, gate=gate)
    assert fitted.refined_error < fitted.solved_error < 0.25


@pytest.mark.parametrize("gate", ["swiglu", "glu"])
def test_a_unit_that_is_silent_on_the_data_is_inherited_whole(gate):
    mlp, rows = problem()
    mlp.first_bias[0] = -6
    firing = 9 * mlp.first[:1] / mlp.first[0].square().sum()
    assert inherit(mlp, rows, gate)(firing)[0, 0].item() == pytest.approx(3, rel=0.03)


def test_leverage_saves_a_unit_that_would_go():
    equations, _ = equations_for(*problem())
    unit = min({*range(HIDDEN)} - {*select(equations, IDENTITY, WIDTH, ONES).kept.tolist()})
    leverage = ONES.index_fill(0, torch.tensor(unit), 1e4)
    assert unit in select(equations, IDENTITY, WIDTH, leverage).kept


@pytest.mark.slow
@seeds
@biases
def test_solve_is_weighted_least_squares_up_to_its_ridge(seed, bias):
    mlp, rows = problem(seed, bias=bias, rows=500_000)
    equations, units = equations_for(mlp, rows, bias)
    weight, offset = equations.solve(torch.arange(WIDTH))
    design = functional.pad(units[:, :WIDTH], (0, int(bias)), value=1.0)
    scale = rows.weights.sqrt()[:, None]
    best = design @ torch.linalg.lstsq(design * scale, rows.targets * scale, rcond=1e-6).solution
    assert (units[:, :WIDTH] @ weight.T + offset - best).norm() < 0.01 * best.norm()


@seeds
def test_select_agrees_with_refitting_after_every_possible_removal(seed):
    equations, _ = equations_for(*problem(seed))
    mixing = torch.randn(D, D)
    root = metric_root(mixing @ mixing.T, 0.02)
    gram, cross = equations.with_ridge(equations.regularization.unseen_activity)
    cross = cross @ root.double()

    def explained(kept):
        return (cross[kept] * torch.linalg.solve(gram[kept][:, kept], cross[kept])).sum()

    kept = list(range(HIDDEN))
    while len(kept) > WIDTH:
        kept = max((kept[:i] + kept[i + 1 :] for i in range(len(kept))), key=explained)
    assert select(equations, root, WIDTH, ONES).kept.tolist() == kept


def test_a_unit_that_is_silent_on_the_data_is_kept_if_its_output_is_large():
    mlp, rows = problem(activation=functional.relu)
    mlp.first_bias[:2] = -50
    mlp.second[:, 0] *= 5
    mlp.second[:, 1] /= 5
    equations, units = equations_for(mlp, replace(rows, targets=mlp(rows.inputs)))
    assert not units[:, :2].any()
    assert select(equations, IDENTITY, WIDTH, ONES).kept[0] == 0
    assert 1 not in select(equations, IDENTITY, WIDTH, ONES).kept


@seeds
@biases
def test_changing_coordinates_keeps_the_function(seed, bias):
    _, rows = problem(seed)
    block, mixing = SwiGLU(D, WIDTH, bias, bias).requires_grad_(False), torch.randn(D, D)
    root = metric_root(mixing @ mixing.T, 0.02)
    with torch.no_grad():
        coordinates = Coordinates(block, rows, root)
        inside = coordinates.enter(block)
        expected, close = block(rows.inputs), {"atol": 1e-4, "rtol": 1e-3}
        assert torch.allclose(inside(coordinates.rows(rows).inputs), expected @ root, **close)
        assert torch.allclose(coordinates.leave(inside)(rows.inputs), expected, **close)


@biases
@pytest.mark.parametrize("activation", [functional.gelu, functional.relu])
def test_refinement_lowers_the_error_and_brings_up_alive(activation, bias):
    mlp, rows = problem(activation=activation, bias=bias)
    fitted = fit(mlp, rows)
    assert fitted.refined_error < 0.97 * fitted.solved_error < 0.1
    assert fitted.block.gated.up_proj(rows.inputs).std(0).mean() > 0.015
    assert not bias or fitted.ungated_error > 1.02 * fitted.refined_error


def test_a_change_that_gains_nothing_is_not_kept():
    _, rows = problem()
    origin = SwiGLU(D, WIDTH).requires_grad_(False)
    origin.gated.up_proj.weight.zero_(), origin.gated.up_proj.bias.fill_(1)
    targets = origin(rows.inputs)
    noise = torch.randn_like(targets)
    # Noise that no change of the block can explain: each row comes with both signs of it.
    both = Rows(
        rows.inputs.repeat(2, 1), torch.cat([targets + noise, targets - noise]), torch.ones(6000)
    )
    assert refine._part_of_the_way(origin, SwiGLU(D, WIDTH).requires_grad_(False), both) is origin


def test_a_refinement_that_diverges_is_discarded(monkeypatch):
    monkeypatch.setitem(vars(RECIPE), "gate_rate", 1e30)
    fitted = fit(*problem())
    assert fitted.refined_error == fitted.solved_error < 0.1


def test_the_fit_spends_its_units_where_the_metric_says():
    mlp, rows = problem()
    narrow = torch.diag((torch.arange(D) < 2).float())
    errors = [
        relative_error(fit(mlp, rows, metric).block, rows, metric_root(narrow, 0.02))
        for metric in (narrow, IDENTITY)
    ]
    assert errors[0] < 0.95 * errors[1]


@biases
@pytest.mark.parametrize("distinct", [1, 3, 40])
def test_repeated_rows_do_not_break_the_solve(distinct, bias):
    mlp, rows = problem(activation=functional.relu, bias=bias)
    rows = rows[torch.arange(2000) % distinct]
    block = fit(mlp, rows).block
    assert all(weight.isfinite().all() for weight in block.parameters())
    assert (block(rows.inputs) - rows.targets).norm() < 0.1 * rows.targets.norm()


def test_dead_units_and_an_empty_metric_are_harmless():
    mlp, rows = problem(activation=functional.relu)
    mlp.first[: HIDDEN - WIDTH] = 0
    mlp.second[:, : HIDDEN - WIDTH] /= 10
    fitted = fit(mlp, replace(rows, targets=mlp(rows.inputs)), torch.zeros(D, D))
    assert fitted.refined_error < 0.005


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
def test_every_step_has_a_rate_and_the_last_is_measured(steps):
    rates = [rate_factor(step, steps) for step in range(steps)]
    assert min(rates) > 0
    assert max(rates) == 1
