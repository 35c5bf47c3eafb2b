"""Which columns of the data give which of a model's inputs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ffn_surgery.config import DataOptions
from ffn_surgery.data.columns import Columns
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.media import require_libraries
from ffn_surgery.errors import SurgeryError
from ffn_surgery.models.probe import Probe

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
