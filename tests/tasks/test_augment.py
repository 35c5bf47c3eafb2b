"""Changed inputs keep their shape and structure, and follow from the seed."""

import math

import pytest
import torch

from ffn_surgery.recipe import RECIPE
from ffn_surgery.tasks import augment


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("seed", range(4))
def test_rewording_leaves_special_tokens_and_mixes_in_other_rows_and_new_words(seed):
    ids = torch.arange(100, 300)[:, None].repeat(1, 30)
    ids = ids.masked_fill(torch.rand(ids.shape, generator=seeded(seed)) < 0.2, 3)
    new = augment.reworded(ids, torch.arange(10, 9000), seeded(seed))
    assert (new == 3).equal(ids == 3)
    assert new.equal(augment.reworded(ids, torch.arange(10, 9000), seeded(seed)))
    words = ids != 3
    spliced = (new == ids.roll(1, 0))[words].float().mean()
    novel = ((new != ids) & (new != ids.roll(1, 0)))[words].float().mean()
    assert 0.1 < spliced < 0.3
    assert float(novel) == pytest.approx(RECIPE.most_random_words / 2, rel=0.2)


@pytest.mark.parametrize("mirrors", [False, True])
def test_a_crop_lies_inside_its_picture_and_is_mirrored_only_if_it_may_be(mirrors, monkeypatch):
    monkeypatch.setitem(vars(RECIPE), "most_overlay", 0)
    ramp = torch.linspace(0, 1, 48).expand(64, 3, 32, 48)
    crops = augment.reframed(ramp, mirrors, seeded(0))
    spans = crops[:, 0, 0, -1] - crops[:, 0, 0, 0]
    assert crops.shape == ramp.shape
    assert bool((spans < 0).any()) == mirrors
    assert 0.85 * math.sqrt(RECIPE.smallest_crop) < spans.abs().min() < 0.7 < spans.abs().max()
    assert crops.diff().abs().min() > 0


def test_a_clip_is_played_at_other_speeds_with_some_noise():
    tone = torch.sin(2 * torch.pi * 200 * torch.arange(8000) / 8000).expand(40, -1)
    spectra = torch.fft.rfft(augment.replayed(tone, seeded(0))).abs()
    pitches = spectra.argmax(1) / 200
    assert 0.99 / RECIPE.most_speed < pitches.min() < 0.9 < 1.1 < pitches.max()
    assert pitches.max() < 1.01 * RECIPE.most_speed
    levels = (augment.noised(tone, seeded(0)) - tone).std(1) / tone.std()
    assert levels.min() < 0.01 < 0.5 * RECIPE.most_noise < levels.max() < 1.1 * RECIPE.most_noise
