"""Pictures and sound as other cameras, rooms and lines would give them. Each takes a batch."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional

from ffn_surgery.tasks.augment import replayed

type Shift = Callable[[Tensor, Generator], Tensor]

# In samples, of which most models take 16,000 a second.
_ECHO, _ECHO_DECAY, _MUFFLE = 2400, 600, 7


def _blurred(signal: Tensor, generator: Generator) -> Tensor:
    """Over the last two dimensions, by about a fortieth of the shorter."""
    size = 2 * max(1, min(signal.shape[-2:]) // 80) + 1
    return functional.avg_pool2d(signal, size, 1, size // 2, count_include_pad=False)


def _recoloured(pictures: Tensor, generator: Generator) -> Tensor:
    """Channels mixed at random. Negatives would cost a fit much, and are seldom met."""
    channels = pictures.shape[1]
    mixing = torch.rand(len(pictures), channels, channels, generator=generator).square()
    return torch.einsum("boc,bchw->bohw", functional.normalize(mixing, p=1, dim=2), pictures)


def _drawn(pictures: Tensor, generator: Generator) -> Tensor:
    """Dark edges on a light ground."""
    edges = (pictures - _blurred(pictures, generator)).abs().mean(1, keepdim=True)
    ink = (edges / (4 * edges.mean((2, 3), keepdim=True) + 1e-9)).clamp(max=1)
    return (pictures.max() + ink * (pictures.min() - pictures.max())).expand_as(pictures).clone()


def _upside_down(pictures: Tensor, generator: Generator) -> Tensor:
    return pictures.flip(2, 3)


def _noisy(signal: Tensor, generator: Generator) -> Tensor:
    return signal + 0.2 * signal.std() * torch.randn(signal.shape, generator=generator)


def _filtered(clips: Tensor, response: Tensor) -> Tensor:
    """As loud as before."""
    size = clips.shape[1] + len(response)
    spectrum = torch.fft.rfft(clips, size) * torch.fft.rfft(response, size)
    heard = torch.fft.irfft(spectrum, size)[:, : clips.shape[1]]
    return heard * clips.std() / (heard.std() + 1e-12)


def _echoing(clips: Tensor, generator: Generator) -> Tensor:
    tail = torch.randn(_ECHO, generator=generator) * (-torch.arange(_ECHO) / _ECHO_DECAY).exp()
    return _filtered(clips, torch.cat([tail.norm()[None], tail]))


def _muffled(clips: Tensor, generator: Generator) -> Tensor:
    return _filtered(clips, torch.ones(_MUFFLE))


PICTURES: dict[str, Shift] = {
    "recoloured pictures": _recoloured,
    "line drawings": _drawn,
    "blurred pictures": _blurred,
    "pictures upside down": _upside_down,
}
WAVES: dict[str, Shift] = {
    "noisy sound": _noisy,
    "echoing sound": _echoing,
    "muffled sound": _muffled,
    "sound at other speeds": replayed,
}
SPECTRA: dict[str, Shift] = {"noisy sound": _noisy, "smeared sound": _blurred}
