"""New inputs from old ones, for further passes over the data. The original labels anything.

Each takes a batch, whose rows borrow only from each other, and changes each row by a random amount.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from ffn_surgery.recipe import RECIPE


def _uniform(low: float, high: float, like: Tensor, generator: Generator) -> Tensor:
    """One number for each row, shaped to broadcast."""
    shape = len(like), *[1] * (like.ndim - 1)
    return low + (high - low) * torch.rand(shape, generator=generator)


def reworded(ids: Tensor, words: Tensor, generator: Generator) -> Tensor:
    """Splice rows, and put in random `words`. Any other token, as a mask or a separator, stays."""
    is_word, places = torch.isin(ids, words), torch.arange(ids.shape[1])
    # Half of the cuts fall beyond the end.
    after_cut = places >= _uniform(0, 2 * ids.shape[1], ids, generator)
    ids = ids.roll(1, 0).where(after_cut & is_word & is_word.roll(1, 0), ids)
    shares = _uniform(0, RECIPE.most_random_words, ids, generator)
    chosen = is_word & (torch.rand(ids.shape, generator=generator) < shares)
    return words[torch.randint(len(words), ids.shape, generator=generator)].where(chosen, ids)


def reframed(pictures: Tensor, mirrors: bool, generator: Generator) -> Tensor:
    """Crop (rows, channels, height, width), and lay some faintly over others."""
    rows = pictures[:, 0, 0, 0]
    side = _uniform(RECIPE.smallest_crop, 1, rows, generator).sqrt()
    aspect = _uniform(-0.14, 0.14, rows, generator).exp()
    sides = torch.stack([side * aspect, side / aspect], 1).clamp(max=1)
    centres = (1 - sides) * (2 * torch.rand(sides.shape, generator=generator) - 1)
    if mirrors:
        sides[:, 0] *= _uniform(-1, 1, rows, generator).sign()
    frames = torch.cat([sides.diag_embed(), centres[..., None]], 2)
    grid = functional.affine_grid(frames, [*pictures.shape], align_corners=False)
    crops = functional.grid_sample(pictures, grid, "bicubic", "border", align_corners=False)
    shares = _uniform(-RECIPE.most_overlay, RECIPE.most_overlay, pictures, generator).clamp(min=0)
    return crops.lerp(crops.roll(1, 0), shares)


def replayed(clips: Tensor, generator: Generator) -> Tensor:
    """Play (rows, samples) at another speed, in a loop from any point, and add noise."""
    length, change = clips.shape[1], math.log(RECIPE.most_speed)
    speeds = _uniform(-change, change, clips, generator).double().exp()
    times = _uniform(0, length, clips, generator) + speeds * torch.arange(length)
    before, after = (clips.gather(1, (times.long() + n) % length) for n in (0, 1))
    return noised(before.lerp(after, times.frac().to(clips)), generator)


def noised(signal: Tensor, generator: Generator) -> Tensor:
    level = _uniform(0, 1, signal, generator).square() * RECIPE.most_noise * signal.std()
    return signal + level * torch.randn(signal.shape, generator=generator)
