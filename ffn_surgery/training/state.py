"""What a checkpoint holds besides tensors, and whether a command may go on from it."""

from typing import Any

from ffn_surgery.config import INCIDENTAL, RecoverOptions, differences
from ffn_surgery.errors import SurgeryError
from ffn_surgery.report.schema import Metrics, Stage
from ffn_surgery.surgery.site import Record
from ffn_surgery.training.feed import Cursor

FORMAT_VERSION = 1
SAME_OR_AFRESH = "Give what it began with to resume, or another OUT to start afresh."

# The models and the data count by their content, and the steps by their size.
_MAY_DIFFER = INCIDENTAL | {"converted", "revision", "original", "data", "accumulation"}


class Start(Record):
    """Where the run's models were last found, and the hash of the one that it trains."""

    converted: str
    revision: str | None
    original: str | None
    weights_sha256: str


class State(Record):
    """`stage` is the report so far. Its `after` is empty unless this very step was measured.

    `logged` is the length of metrics.jsonl, and `parts` names the files of tensors.
    `rows_checksum` is of what the held-out rows and those of the first round hold.
    """

    format_version: int = FORMAT_VERSION
    run_id: str
    recipe: dict[str, Any]
    start: Start
    stage: Stage
    cursor: Cursor
    step: int = 0
    done: float = 0.0
    best_step: int = 0
    best: Metrics
    logged: int = 0
    rows_checksum: int | None = None
    parts: tuple[str, ...] = ()

    def but(self, stage: dict[str, Any] | None = None, **changes: Any) -> "State":
        return self.model_copy(update=changes | {"stage": self.stage.model_copy(update=stage)})


def recipe_of(options: RecoverOptions, precision: str) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude=_MAY_DIFFER) | {"precision": precision}


def require_same_recipe(state: State, options: RecoverOptions, precision: str, size: int) -> None:
    """`size` processes may share the steps differently, but not change them."""
    then, now, training = dict(state.recipe), recipe_of(options, precision), state.stage.training
    if training and options.accumulation not in (None, state.stage.options["accumulation"]):
        then["batches in a step"] = training.batches_per_step
        now["batches in a step"] = (options.accumulation or 1) * size
    if changes := differences(then, now):
        raise SurgeryError(
            f"{options.out}.work holds a run with other options:{changes}", SAME_OR_AFRESH
        )
