"""Images and audio: how a row holds them, and how they are decoded."""

import io
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ffn_surgery.errors import SurgeryError

SUFFIXES = {
    "image": (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".avif"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
_LIBRARIES = {"image": ("vision", ["PIL"]), "audio": ("audio", ["soundfile", "soxr", "jiwer"])}


class Unusable(Exception):
    """A row that cannot be used. The message is the reason, under which it is counted."""


def require_libraries(kind: str) -> None:
    extra, modules = _LIBRARIES[kind]
    for module in modules:
        try:
            import_module(module)
        except ImportError:
            raise SurgeryError(
                f"Reading {kind} data needs the `{extra}` extra, and {module} is not installed.",
                f'Run `pip install ".[{extra}]"` in the checkout of ffn_surgery.',
            ) from None


def kind_of_file(name: str) -> str | None:
    return next((kind for kind, ends in SUFFIXES.items() if name.lower().endswith(ends)), None)


def is_media(value: object) -> bool:
    """A local file, or what `datasets` stores: a file's bytes, or an array of samples."""
    return isinstance(value, Path) or (
        isinstance(value, dict) and ("bytes" in value or "sampling_rate" in value)
    )


def _file(value: Any) -> Any:
    if isinstance(value, Path):
        if not value.is_file():
            raise Unusable("the file is missing")
        return value
    if value.get("bytes") is not None:
        return io.BytesIO(value["bytes"])
    from datasets.utils.file_utils import xopen

    with xopen(value["path"], "rb") as file:
        return io.BytesIO(file.read())


def decode_image(value: Any, channels: int) -> Any:
    """Upright and in RGB, as `pipeline` would load it; grey for a model with one channel."""
    from PIL import Image, ImageOps

    try:
        with Image.open(_file(value)) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):
                # `convert` would clip these values to 255, and leave a white picture.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unusable("the image cannot be decoded") from error


def decode_audio(value: Any, rate: int, longest_seconds: float) -> tuple[np.ndarray, bool]:
    """Mono samples at `rate`, and whether the clip was longer and has been cut."""
    import soundfile
    import soxr

    try:
        if isinstance(value, dict) and "array" in value:
            samples, stored_rate = np.asarray(value["array"], np.float32), value["sampling_rate"]
        else:
            with soundfile.SoundFile(_file(value)) as file:
                stored_rate = file.samplerate
                frames = int(longest_seconds * stored_rate) + 1
                samples = file.read(frames, dtype="float32", always_2d=True).mean(1)
    except (OSError, RuntimeError, ValueError) as error:
        raise Unusable("the audio cannot be decoded") from error
    if len(samples) < stored_rate / 10 or not np.isfinite(samples).all():
        raise Unusable("the audio is under 0.1 s long, or not finite")
    kept = samples[: int(longest_seconds * stored_rate)]
    resampled = kept if stored_rate == rate else soxr.resample(kept, stored_rate, rate)
    return resampled, len(kept) < len(samples)
