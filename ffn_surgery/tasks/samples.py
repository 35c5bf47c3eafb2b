"""The inputs whose outputs a report shows side by side. None is a row of the user's data."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ffn_surgery.data.batch import Example, Sample
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.errors import SurgeryError, explained

SEPARATOR = "||"
_OPENINGS = "The oldest bridge in the city", "To make good bread, you need", "In 1969, engineers at"
_TEXTS = (
    "The train from Paris reached Berlin two hours late.",
    "Maria Lopez said that the new library is wonderful.",
    "Our flight to Rome was delayed, and the food was awful.",
)
_PAIRS = (
    f"When did the train arrive? {SEPARATOR} {_TEXTS[0]}",
    f"Who likes the library? {SEPARATOR} {_TEXTS[1]}",
    f"How do bees make honey? {SEPARATOR} {_TEXTS[2]}",
)


def row_samples(
    given: Sequence[str], layout: Layout, encode: Callable[[Row, Layout], list[Example]]
) -> list[Sample]:
    """Those that the user gave, or else our own if the model reads text alone."""
    if layout.tensors and given:
        raise SurgeryError("--sample cannot stand for rows of arrays.", "Leave it out.")
    ours = () if layout.media or layout.tensors else _PAIRS if len(layout.texts) == 2 else _TEXTS
    return _chosen(given, ours, lambda text: _sample(text, layout, encode))


def openings(given: Sequence[str], encode: Callable[[str], Tensor]) -> list[Sample]:
    """For a model that continues a text."""

    def sample(text: str) -> Sample:
        if not len(ids := encode(text)):
            raise SurgeryError(f"The sample `{text}` has no tokens.", "Give a text to continue.")
        return Sample(text, prompt_example(ids))

    return _chosen(given, _OPENINGS, sample)


def prompt_example(ids: Tensor) -> Example:
    return Example({"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}, len(ids))


def _chosen(
    given: Sequence[str], ours: Sequence[str], make: Callable[[str], Sample]
) -> list[Sample]:
    if given:
        return [*map(make, given)]
    # A model of proteins, say, cannot read ours.
    with suppress(SurgeryError):
        return [*map(make, ours)]
    return []


def unnamed(held_out: Sequence[Example]) -> list[Sample]:
    """For images and clips, where an output is too short to give its input away."""
    firsts = enumerate(held_out[: len(_TEXTS)], 1)
    return [Sample(f"held-out example {number}", each.loaded()) for number, each in firsts]


def _sample(text: str, layout: Layout, encode: Callable[[Row, Layout], list[Example]]) -> Sample:
    kinds = [*(f"{kind} file" for kind in layout.media), *["text"] * len(layout.texts)]
    cure = f"Give --sample in this form: '{f' {SEPARATOR} '.join(kinds)}'."
    parts = [part.strip() for part in text.split(SEPARATOR, len(kinds) - 1)]
    if len(parts) < len(kinds):
        raise SurgeryError(f"The sample `{text}` lacks a part.", cure)
    files = [Path(part).expanduser() for part in parts[: len(layout.media)]]
    texts = parts[len(files) :]
    row = dict(zip([*layout.media.values(), *layout.texts], [*files, *texts], strict=True))
    with explained(f"Cannot use the sample `{text}`", cure):
        example = encode(row, layout)[0]
    return Sample(f" {SEPARATOR} ".join([*(file.name for file in files), *texts]), example)
