"""Turn the cells of a row into a model's inputs: text, images, audio, or ready-made tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.data.batch import DECODER_IDS, Example
from ffn_surgery.data.columns import is_chat, text_of
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.left_out import EMPTY
from ffn_surgery.data.media import Unusable, decode_audio, decode_image, is_media
from ffn_surgery.errors import explained
from ffn_surgery.models.probe import Probe
from ffn_surgery.tasks.layout import needed_tensors, tensors_needed
from ffn_surgery.tasks.task import Subject

# Attention over frames is quadratic, and Whisper takes no more.
_LONGEST_CLIP_SECONDS = 30


def tensor_example(probe: Probe, row: Row, names: tuple[str, ...]) -> Example:
    inputs = {}
    for name in names:
        if row.get(name) in (None, []):
            raise Unusable(EMPTY)
        with explained(f"Cannot read column `{name}`", "Give each row a regular array of numbers."):
            tensor, like = torch.tensor(row[name]), probe.inputs.get(name)
        if like is not None:
            tensor = tensor.to(like.dtype)
        # Some arguments, such as flattened patches, have no batch dimension.
        inputs[name] = tensor if like is not None and tensor.ndim == like.ndim else tensor[None]
    mask = inputs.get("attention_mask")
    if mask is not None and "input_ids" in inputs:
        # Padding is cut from every input that runs along the text.
        along = [
            name
            for name in inputs
            if inputs[name].shape[:2] == mask.shape and "decoder" not in name
        ]
        inputs |= {name: inputs[name][:, mask[0] != 0] for name in along}
    return example_of(probe, inputs)


def example_of(probe: Probe, inputs: Mapping[str, Any], **details: Any) -> Example:
    kept = {name: value for name, value in inputs.items() if name in probe.accepted}
    tensors = {name: value for name, value in kept.items() if isinstance(value, Tensor)}
    text = sum(tensors[name].numel() for name in ("input_ids", DECODER_IDS) if name in tensors)
    values = sum(tensor.numel() for name, tensor in tensors.items() if _is_signal(probe, name))
    return Example(kept, max(1, text + round(values * probe.positions_per_value)), **details)


def _is_signal(probe: Probe, name: str) -> bool:
    like = probe.inputs.get(name)
    return isinstance(like, Tensor) and like.is_floating_point()


def cell_text(row: Row, column: str, tokenizer: Any) -> str:
    if not (text := text_of(row, column, tokenizer)).strip():
        raise Unusable(EMPTY)
    return text if is_chat(row[column]) else text.strip()


def text_inputs(
    tokenizer: Any, texts: tuple[Any, ...], length: int, **settings: Any
) -> tuple[Any, bool]:
    """One text or a pair, and whether it had to be truncated."""
    # A model that takes no mask, such as SigLIP, was trained on text padded to one length.
    fixed = "attention_mask" not in tokenizer.model_input_names and tokenizer.pad_token
    padding = "max_length" if fixed and length <= 128 else False
    encoding = tokenizer(
        *texts, truncation=True, max_length=length, padding=padding, return_tensors="pt", **settings
    )
    if not encoding.input_ids.numel():
        raise Unusable(EMPTY)
    full = encoding.input_ids.shape[1] == length
    return encoding, full and len(tokenizer(*texts, verbose=False, **settings).input_ids) > length


def clip_limits(subject: Subject) -> tuple[int, float]:
    """The sampling rate, and the longest clip in seconds."""
    extractor = subject.preprocessors.feature_extractor
    return extractor.sampling_rate, getattr(
        extractor, "chunk_length", None
    ) or _LONGEST_CLIP_SECONDS


def decoded_media(subject: Subject, row: Row, layout: Layout) -> tuple[dict[str, Any], bool]:
    """A processor's arguments for the row's image and audio, and whether the audio was cut."""
    arguments: dict[str, Any] = {}
    cut = False
    for kind, column in layout.media.items():
        if not is_media(value := row.get(column)):
            raise Unusable(f"it has no {kind}")
        if kind == "image":
            vision = getattr(subject.config, "vision_config", None) or subject.config
            arguments["images"] = decode_image(value, getattr(vision, "num_channels", 3))
        else:
            arguments["audio"], cut = decode_audio(value, *clip_limits(subject))
    return arguments, cut


def media_inputs(subject: Subject, row: Row, layout: Layout) -> tuple[dict[str, Any], bool]:
    media, cut = decoded_media(subject, row, layout)
    inputs: dict[str, Any] = {}
    if "images" in media:
        inputs |= subject.preprocessors.image_processor(media["images"], return_tensors="pt")
    if "audio" in media:
        extractor = subject.preprocessors.feature_extractor
        inputs |= extractor(
            media["audio"], sampling_rate=extractor.sampling_rate, return_tensors="pt"
        )
    return inputs, cut


def require_complete(probe: Probe, example: Example) -> None:
    """The model may take more than text, images and audio, as a layout model takes boxes."""
    lacking = [name for name in needed_tensors(probe) if name not in example.inputs]
    if lacking := [name for name in lacking if not name.endswith(("_ids", "_mask"))]:
        raise tensors_needed(
            probe, f"This model needs `{lacking[0]}`, which the data does not give."
        )
