"""What a checkpoint holds besides tensors."""

from typing import Any

from ffn_surgery.data.stream import StreamState
from ffn_surgery.report.schema import Metrics, Stage
from ffn_surgery.surgery.site import Record

FORMAT_VERSION = 1


class Start(Record):
    """Where the run's models were last found, and the hash of the one that it trains."""

    converted: str
    revision: str | None
    original: str | None
    weights_sha256: str


class State(Record):
    """`stage` is the report so far. Its `after` is empty unless this very step was measured.

    `recipe` is its identity, and `cursor` the stream's state.
    `logged` is the length of metrics.jsonl, and `parts` names the files of tensors.
    `rows_checksum` is of what the held-out rows and those of the first round hold.
    """

    format_version: int = FORMAT_VERSION
    run_id: str
    recipe: dict[str, Any]
    start: Start
    stage: Stage
    cursor: StreamState
    step: int = 0
    done: float = 0.0
    best_step: int = 0
    best: Metrics
    logged: int = 0
    rows_checksum: int | None = None
    parts: tuple[str, ...] = ()

    def but(self, stage: dict[str, Any] | None = None, **changes: Any) -> "State":
        return self.model_copy(update=changes | {"stage": self.stage.model_copy(update=stage)})
