"""The optimizer and its rate, on problems whose answers are known."""

import math

import pytest
import torch
from torch import nn

from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.training.optimizer import Optimizer, clip_gradients, gradient_norm, typical_sizes
from ffn_surgery.training.owners import Owners
from ffn_surgery.training.soap import RowScaled, Soap, rotated_sides
from ffn_surgery.training.trial import rate_for

CPU, EXACT = torch.device("cpu"), Dtypes(torch.float32)


def test_without_rotation_it_is_torchs_adam_with_clipping_even_from_adams_own_state(monkeypatch):
    monkeypatch.setitem(vars(RECIPE), "least_gradient_share", 0)
    torch.manual_seed(0)
    theirs = nn.Parameter(torch.randn(5, 3))
    adam = torch.optim.Adam([theirs], 0.01, RECIPE.betas)
    for _ in range(3):
        theirs.grad = torch.randn(5, 3)
        adam.step()
    ours = {"matrix": nn.Parameter(theirs.detach().clone())}
    optimizer = Optimizer(ours, None, EXACT, ONE_PROCESS, plain=True)
    for kind, name in (("means", "exp_avg"), ("squares", "exp_avg_sq")):
        optimizer.tensors[f"{kind}/matrix"].tensor.copy_(adam.state[theirs][name])
    optimizer.migrate(3)
    for step in range(4, 24):
        theirs.grad = torch.randn(5, 3) * torch.rand(())
        ours["matrix"].grad = theirs.grad.clone()
        clip_gradients(ours.values(), float(gradient_norm(ours.values(), ONE_PROCESS)), 1)
        optimizer.step(0.01, step, 0, 1e-8)
        nn.utils.clip_grad_norm_(theirs, 1)
        adam.step()
    torch.testing.assert_close(ours["matrix"], theirs)


def test_a_weight_that_no_step_uses_stays():
    weights = {name: nn.Parameter(torch.ones(4, 3)) for name in ("matrix", "table")}
    optimizer = Optimizer(weights, weights["table"], EXACT, ONE_PROCESS)
    for step in range(1, 22):
        assert gradient_norm(weights.values(), ONE_PROCESS) == 0
        optimizer.step(0.1, step, 0)
    assert all(weight.eq(1).all() for weight in weights.values())


@pytest.mark.parametrize("name", ["matrix", "table"])
def test_rounding_errors_alone_hardly_move_a_weight(name):
    torch.manual_seed(0)
    moved = []
    for size in (1e-8, 1):
        weights = {each: nn.Parameter(torch.ones(4, 3)) for each in ("matrix", "table")}
        optimizer = Optimizer(weights, weights["table"], EXACT, ONE_PROCESS)
        for step in range(1, 22):
            for weight in weights.values():
                weight.grad = size * torch.randn(4, 3)
            optimizer.step(0.1, step, 0, RECIPE.gradient_floor)
        moved.append((weights[name] - 1).norm())
    assert moved[0] < 1e-3 * moved[1]


class Regression:
    """Noisy least squares, badly conditioned along no axis. `excess` is the loss over its least."""

    def __init__(self, seed, size=1.0, noise=0.3):
        torch.manual_seed(seed)
        self.inward, self.outward = (
            torch.linalg.qr(torch.randn(n, n)).Q * torch.logspace(0, -1.3, n) for n in (24, 16)
        )
        self.size, self.noise, self.error = size, noise, torch.zeros(16, 24)

    def gradient(self):
        x = torch.randn(64, 24) @ self.inward.T / self.size
        residuals = x @ self.error.T @ self.outward + self.noise * torch.randn(64, 16)
        return self.outward @ residuals.T @ x / 64

    def excess(self):
        return float((self.outward.T @ self.error @ self.inward / self.size).square().sum() / 2)

    def tried(self, sides):
        rule = Soap((16, 24), sides, CPU)
        for count in range(1, 9):
            rule.gather_factors(self.gradient(), count)
        rule.refresh()
        for count in range(1, 9):
            rule.gather_squares(self.gradient(), count)
        return rule


@pytest.mark.parametrize("seed", range(3))
def test_rotating_beats_adam_at_the_best_rate_of_each(seed):
    def left(sides, rate):
        problem = Regression(seed, noise=0.01)
        problem.error = torch.randn(16, 24)
        rule = problem.tried(sides)
        for step in range(1, 151):
            problem.error -= rate * (1 - step / 151) * rule.update(problem.gradient(), step, 8)
        return problem.excess()

    adam, soap = (min(left(sides, rate) for rate in (0.1, 0.3, 1, 3)) for sides in ([], [0, 1]))
    assert soap < adam / 10


@pytest.mark.parametrize(("seed", "size", "noise"), [(0, 1, 0.3), (1, 50, 0.3), (2, 0.1, 4)])
def test_the_rate_holds_the_loss_at_the_floor_that_it_was_chosen_for(seed, size, noise):
    problem = Regression(seed, size, noise)
    rule, loss, excesses = problem.tried([0, 1]), 16 * noise**2 / 2 / 20, []
    rate = rate_for(loss, float(rule.noise()), 10**6, math.inf)
    for step in range(1, 1201):
        problem.error -= rate * rule.update(problem.gradient(), step, 8)
        excesses.append(problem.excess())
    assert sum(excesses[600:]) / 600 == pytest.approx(RECIPE.noise_floor * loss, rel=0.35)
    for side in (0, 1):
        basis = rule.state[f"basis{side}"]
        torch.testing.assert_close(basis.T @ basis, torch.eye(len(basis)))


def test_a_rate_is_bounded_by_the_weights_size_and_is_zero_without_a_gradient():
    assert rate_for(1, 1e-9, 1000, 0.5) == 0.5 * RECIPE.most_relative_rate
    assert rate_for(1, 0, 1000, 0.5) == 0
    assert rate_for(1, 1e6, 10, 0.5) < rate_for(1, 1e6, 100, 0.5)


def test_a_table_moves_only_the_words_seen_and_a_faint_one_less():
    gradient = torch.zeros(10, 4).index_fill(0, torch.tensor([1]), 1)
    gradient[2] = 1e-3
    sizes = RowScaled(10, CPU).update(gradient, 1, 0).norm(dim=1)
    assert sizes.nonzero()[:, 0].tolist() == [1, 2]
    assert sizes[2] < 0.1 * sizes[1]


def test_up_takes_the_size_that_it_should_come_to_have():
    sizes = {"a.gate_proj.weight": 0.5, "a.up_proj.weight": 0.001, "a.up_proj.bias": -0.25}
    weights = {name: torch.full((3, 3), size) for name, size in sizes.items()}
    assert typical_sizes(weights, ONE_PROCESS)["a.up_proj.weight"] == 0.125


def test_steps_too_small_for_the_saved_dtype_add_up():
    weights = {dtype: nn.Parameter(torch.ones(4, 3)) for dtype in (torch.float32, torch.bfloat16)}
    for dtype, weight in weights.items():
        optimizer = Optimizer({"matrix": weight}, None, Dtypes(dtype), ONE_PROCESS, plain=True)
        for step in range(1, 201):
            weight.grad = torch.ones(4, 3)
            optimizer.step(1e-4, step, 0)
            assert weight.equal(weight.to(dtype).float())
    assert weights[torch.bfloat16].equal(weights[torch.float32].bfloat16().float())
    assert weights[torch.bfloat16].max() < 0.99


def test_a_model_of_seven_billion_leaves_most_of_eight_gpus_free():
    """Its weights, their gradients, what is carried and the original are sharded evenly."""
    layer = [(3 * 4096, 4096), (4096, 4096), (10_880, 4096), (10_880, 4096), (4096, 10_880)]
    with torch.device("meta"):
        weights = {f"{n} {k}": torch.empty(s) for n in range(34) for k, s in enumerate(layer)}
    parameters = sum(weight.numel() for weight in weights.values())
    owned = [Owners(weights, World(rank, 8)).mine for rank in range(8)]
    assert sorted(name for names in owned for name in names) == sorted(weights)
    assert parameters > 6.7e9
    for names in owned:
        shapes = [weights[name].shape for name in names]
        rules = [Soap(shape, rotated_sides(shape), torch.device("meta")) for shape in shapes]
        state = sum(tensor.nbytes for rule in rules for tensor in rule.state.values())
        assert all(rotated_sides(shape) for shape in shapes)
        assert state + 16 * parameters / 8 < 27e9


def test_rotations_in_bfloat16_give_nearly_the_same_update():
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    exact, rough = (Soap((24, 16), [0, 1], cpu, each) for each in (torch.float32, torch.bfloat16))
    for step in range(1, 13):
        gradient = torch.randn(24, 16, generator=generator) * torch.logspace(0, 1.5, 16)
        for name, tensor in exact.state.items():
            rough.state[name].copy_(tensor)
        wanted, found = (each.update(gradient, step, 0) for each in (exact, rough))
        assert 0 < (found - wanted).norm() < 0.1 * wanted.norm()
