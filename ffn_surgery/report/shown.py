"""Both models' outputs for the samples, and for the inputs at which they differ most."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from ffn_surgery.data.batch import Sample
from ffn_surgery.evaluation.assess import Apart
from ffn_surgery.evaluation.compare import outputs
from ffn_surgery.report.schema import Difference, SideBySide
from ffn_surgery.tasks.task import Task

type Described = tuple[list[str], list[str]]


def describe(
    task: Task, model: Any, samples: Sequence[Sample], apart: Sequence[Apart]
) -> Described:
    return outputs(task, model, samples), outputs(task, model, [each.sample for each in apart])


def side_by_side(
    samples: Sequence[Sample], apart: Sequence[Apart], old: Described, new: Described
) -> dict[str, Any]:
    """The fields that a report gives them."""
    pairs = zip(samples, old[0], new[0], strict=False)
    return {
        "samples": tuple(SideBySide(input=s.shown, original=a, converted=b) for s, a, b in pairs),
        "differences": tuple(
            Difference(
                probe=each.probe,
                distance=each.distance,
                input=each.sample.shown,
                original=a or "",
                converted=b or "",
            )
            for each, a, b in zip_longest(apart, old[1], new[1])
        ),
    }
