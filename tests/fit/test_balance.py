"""Balancing and thinning change how rows are drawn, and not the problem that they pose."""

import pytest
import torch

from ffn_surgery.fit.balance import balanced, thinned
from ffn_surgery.fit.problem import MLP, Rows


def problem(seed, count):
    generator = torch.Generator().manual_seed(seed)
    first, second, x = (
        torch.randn(*s, generator=generator) for s in ((32, 8), (8, 32), (count, 8))
    )
    mlp = MLP(first, None, torch.relu, second, None)
    weights = torch.ones(count).index_fill(0, torch.arange(0, count, 50), 40)
    return mlp, Rows(x, mlp(x) + 3, weights), generator


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [100, 2000])
def test_copies_even_the_weights_and_keep_each_rows_correction(seed, count):
    mlp, rows, generator = problem(seed, count)
    result = balanced(mlp, rows, 10**6, generator)
    assert len(result) >= max(count, 0.9 * 12 * 32)
    assert result.weights.max() < 3 * result.weights.min()
    assert len(result.inputs.unique(dim=0)) > 0.95 * len(result)
    assert torch.allclose(result.targets - mlp(result.inputs), torch.tensor(3.0), atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_thinning_keeps_the_heavy_rows_and_the_total_weight(seed):
    _, rows, generator = problem(seed, 20_000)
    result = thinned(rows, 4000, generator)
    assert len(result) < 4000
    assert (result.weights == 40).sum() == 400
    assert result.weights.sum().item() == pytest.approx(rows.weights.sum().item(), rel=0.04)
