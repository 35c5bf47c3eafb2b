"""The inputs whose outputs a report shows side by side. None is a row of the user's data."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ffn_surgery.data.files import Row
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.tasks.examples import Example
from ffn_surgery.tasks.layout import Layout

SEPARATOR = "||"
OPENINGS = "The oldest bridge in the city", "To make good bread, you need", "In 1969, engineers at"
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


class Sample(NamedTuple):
    shown: str
    example: Example


def row_samples(
    given: Sequence[str], layout: Layout, encode: Callable[[Row, Layout], list[Example]]
) -> list[Sample]:
    """Those that the user gave, or else our own if the model reads text alone."""
    if layout.tensors and given:
        raise SurgeryError("--sample cannot stand for rows of arrays.", "Leave it out.")
    if not given and not (layout.media or layout.tensors):
        given = _PAIRS if len(layout.texts) == 2 else _TEXTS
    return [_sample(text, layout, encode) for text in given]


def unnamed(held_out: Sequence[Example]) -> list[Sample]:
    """For images and clips, where an output is too short to give its input away."""
    firsts = held_out[: len(_TEXTS)]
    return [Sample(f"held-out example {number}", each) for number, each in enumerate(firsts, 1)]


def _sample(text: str, layout: Layout, encode: Callable[[Row, Layout], list[Example]]) -> Sample:
    kinds = [*(f"{kind} file" for kind in layout.media), *["text"] * len(layout.texts)]
    cure = f"Give --sample in this form: '{f' {SEPARATOR} '.join(kinds)}'."
    parts = [part.strip() for part in text.split(SEPARATOR, len(kinds) - 1)]
    if len(parts) < len(kinds):
        raise SurgeryError(f"The sample `{text}` lacks a part.", cure)
    files, texts = (
        [Path(p).expanduser() for p in parts[: len(layout.media)]],
        parts[len(layout.media) :],
    )
    row = dict(zip([*layout.media.values(), *layout.texts], [*files, *texts], strict=True))
    with explained(f"Cannot use the sample `{text}`", cure):
        example = encode(row, layout)[0]
    return Sample(f" {SEPARATOR} ".join([*(file.name for file in files), *texts]), example)
