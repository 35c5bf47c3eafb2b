"""The search for widths, on models that are only formulas."""

import random

import pytest
import torch
from test_allocation import site

from ffn_surgery.recipe import RECIPE
from ffn_surgery.surgery.allocation import narrowest_within, predicted
from ffn_surgery.surgery.budget import Budget, Standing

HIDDEN, LAYERS = 512, 8


def curves(rng):
    rising = torch.linspace(0.01, 1, 7 * HIDDEN // 8).double().square()
    return {site(str(n), 128, HIDDEN): 10 ** rng.uniform(-1, 0) * rising for n in range(LAYERS)}


def search(believed, true, usage):
    """A model is the list of its widths so far. Gives the last, and how many blocks were fitted."""

    def measure(widths):
        distance = predicted(true, [*widths, *[HIDDEN] * (LAYERS - len(widths))])
        return Standing(distance, usage(distance))

    def fitted(width):
        fits.append(width)
        return width

    widths, fits = [], []
    budget = Budget(believed, measure([each.width for each in true]), measure)
    for each in true:
        width, standing = budget.fit(each, fitted, lambda width: [*widths, width])
        budget.accept(each, width, standing)
        widths.append(width)
    return widths, len(fits)


@pytest.mark.parametrize("seed", range(12))
def test_wrong_costs_still_give_nearly_the_fewest_parameters_within_the_limit(seed):
    rng = random.Random(seed)
    true, bias = curves(rng), 3 ** rng.uniform(-1, 1)
    believed = {each: costs * bias * 1.5 ** rng.uniform(-1, 1) for each, costs in true.items()}
    limit = rng.uniform(0.1, 2) * predicted(true, [each.width for each in true])
    widths, fits = search(believed, true, lambda distance: distance / limit)
    assert 0.7 * limit < predicted(true, widths) <= RECIPE.budget_aim * limit
    assert sum(widths) <= 1.04 * sum(narrowest_within(true, RECIPE.budget_aim * limit))
    assert fits < 2 * LAYERS


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("edge", [0.01, 0.5, 1.5])
def test_a_metric_that_moves_in_one_jump_is_kept(seed, edge):
    true = curves(random.Random(seed))
    edge *= predicted(true, [each.width for each in true])
    widths, _ = search(true, true, lambda distance: 1e6 * (distance > edge))
    assert predicted(true, widths) <= edge


def test_a_limit_that_nothing_meets_leaves_every_layer_whole():
    true = curves(random.Random(0))
    assert search(true, true, lambda distance: 2 + distance)[0] == [HIDDEN] * LAYERS
