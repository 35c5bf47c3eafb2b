import random

import numpy as np
import pytest
import torch
from torch import nn

from ffn_surgery.modeling_swiglu import SwiGLU
from ffn_surgery.surgery.width import exact_width, matched_width, parameter_count


def count(module):
    return sum(weight.numel() for weight in module.parameters())


def test_known_value():
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(size=(2, 8)))
    block = SwiGLU(8, 16, bias=False, down_bias=False)
    for linear in (block.gated.gate_proj, block.gated.up_proj, block.down_proj):
        shape = linear.in_features, linear.out_features
        linear.weight.data = torch.tensor(rng.normal(scale=0.3, size=shape)).T
    y = block(x)
    assert y.shape == (2, 8)
    assert y[0, 0].item() == pytest.approx(-0.1005, abs=5e-5)


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8), (2, 3, 5, 8)])
def test_shape_is_kept(shape):
    assert SwiGLU(8, 20)(torch.randn(shape)).shape == shape


def test_changing_one_position_changes_no_other():
    torch.manual_seed(0)
    block, x = SwiGLU(8, 20), torch.randn(2, 5, 8)
    changed = x.clone()
    changed[1, 3] += 1
    assert (block(x) != block(changed)).any(-1).nonzero().tolist() == [[1, 3]]


@pytest.mark.parametrize("seed", range(25))
def test_parameter_count_matches(seed):
    rng = random.Random(seed)
    features = rng.randrange(64, 8192)
    hidden = rng.randrange(3 * features, 8 * features)
    bias, down_bias = rng.random() < 0.5, rng.random() < 0.5
    width = matched_width(features, hidden, bias, down_bias)
    with torch.device("meta"):
        mlp = nn.Sequential(
            nn.Linear(features, hidden, bias), nn.Linear(hidden, features, down_bias)
        )
        block = SwiGLU(features, width, bias, down_bias)
    assert count(block) == pytest.approx(count(mlp), rel=0.005)
    assert count(block) == parameter_count(features, width, bias, down_bias, gated=True)
    assert count(mlp) == parameter_count(features, hidden, bias, down_bias, gated=False)


@pytest.mark.parametrize(
    ("features", "hidden", "width"), [(768, 3072, 2048), (1024, 4096, 2720), (4, 16, 11)]
)
def test_width_is_rounded_for_hardware_or_else_to_the_nearest(features, hidden, width):
    assert matched_width(features, hidden, bias=False, down_bias=False) == width
    assert exact_width(features, hidden, bias=False) == pytest.approx(hidden * 2 / 3)
