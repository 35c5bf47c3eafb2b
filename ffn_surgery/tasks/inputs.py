"""Which columns give which of a model's inputs, and how: text, images, audio, or arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import DECODER_IDS, Example
from ffn_surgery.data.columns import Columns, is_chat, text_of
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.left_out import EMPTY
from ffn_surgery.data.media import Unusable, decode_audio, decode_image, is_media, require_libraries
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.models.probe import Probe
from ffn_surgery.tasks.task import Subject

PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("anchor", "positive"),
    *(
        (first, second)
        for first in ("query", "question")
        for second in ("passage", "document", "context", "sentence", "text")
    ),
)
_EXAMPLE_DATA = {"image": "photos/", "audio": "clips/", "text": "rows.csv --text-column text"}
_MEDIA_ARGUMENTS = {
    "image": ("pixel_values", "flattened_patches"),
    "audio": ("input_features", "input_values"),
}
# Attention over frames is quadratic, and Whisper takes no more.
_LONGEST_CLIP_SECONDS = 30


def media_kinds(probe: Probe) -> list[str]:
    return [kind for kind, names in _MEDIA_ARGUMENTS.items() if probe.inputs.keys() & {*names}]


def needed_tensors(probe: Probe) -> list[str]:
    tensors = [name for name, value in probe.inputs.items() if isinstance(value, Tensor)]
    return [name for name in tensors if not name.endswith("attention_mask")]


def _tensor_columns(probe: Probe, columns: Columns) -> tuple[str, ...]:
    """The columns that are named for the model's arguments, if they give all that it needs."""
    arrays = columns.holding(lambda value: isinstance(value, list))
    named = [name for name in arrays if name in probe.accepted and "label" not in name]
    return tuple(named) if {*needed_tensors(probe)} <= {*named} else ()


def find_layout(
    columns: Columns,
    probe: Probe,
    options: DataOptions,
    target_names: Sequence[str],
    text_columns: Callable[[Columns, list[str | None]], tuple[str, ...]],
) -> Layout:
    """`text_columns` picks the input texts, given the target's column and the media's."""
    target = columns.choose(options.target_column, "--target-column", target_names)
    if not options.text_column and (tensors := _tensor_columns(probe, columns)):
        return Layout(tensors=tensors, target=target)
    if not (kinds := media_kinds(probe)) and "input_ids" not in probe.inputs:
        raise tensors_needed(probe, "This model reads neither text, images nor audio.")
    for kind in kinds:
        require_libraries(kind)
    media = {kind: columns.media(kind) for kind in kinds}
    if "input_ids" in probe.inputs:
        if target and target == columns.find(options.text_column or ""):
            target = None
        return Layout(text_columns(columns, [target, *media.values()]), media, target)
    # Where the model reads no text, the text column can only be the transcript or caption.
    return Layout((), media, columns.choose(options.text_column, "--text-column") or target)


def data_needed(probe: Probe, task: str) -> SurgeryError:
    cause = f"Only a causal language model can write its own data; this one is for {task}."
    if not (kinds := media_kinds(probe) + ["text"] * ("input_ids" in probe.inputs)):
        return tensors_needed(probe, cause)
    return SurgeryError(
        cause, f"Give inputs like those it will meet: `--data {_EXAMPLE_DATA[kinds[0]]}`."
    )


def tensors_needed(probe: Probe, cause: str) -> SurgeryError:
    return SurgeryError(
        cause,
        "Give --data a Parquet or JSON Lines file of its inputs as arrays, in columns named "
        f"{', '.join(needed_tensors(probe))}.",
    )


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
        alike = (name for name in inputs if inputs[name].shape[:2] == mask.shape)
        along = [name for name in alike if "decoder" not in name]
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
