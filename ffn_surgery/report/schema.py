"""report.json: where a model came from, and what was done to it. It holds no local path."""

from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from ffn_surgery.config import Options
from ffn_surgery.surgery.site import BlockFit, Plan, Record
from ffn_surgery.version import __version__

REPORT_NAME = "report.json"
FORMAT_VERSION = 3

Metrics = dict[str, float]

# Paths, and the user's own text.
_PRIVATE_OPTIONS = {"model", "converted", "original", "out", "data", "prefix", "base"}


class Origin(Record):
    """The original model. A local one has no name or revision."""

    name: str | None
    revision: str | None
    weights_sha256: str


class CurvePoint(Record):
    """One point of a recovery curve. The held-out loss is under its own name, such as `kl`."""

    model_config = ConfigDict(extra="allow")

    tokens: int
    seconds: float | None = None


class Training(Record):
    """How a recovery ran. The layout is that of its last start."""

    layout: Literal["one process", "DDP", "FSDP2"]
    precision: Literal["float32", "bfloat16"]
    steps: int = 0
    batches_per_step: int
    learning_rate: float


class Stage(Record):
    """One command that changed the weights. `before` and `after` share their held-out data."""

    command: Literal["convert", "recover", "export"]
    options: dict[str, Any]
    versions: dict[str, str]
    seconds: float
    processes: int = 1
    data: str | None = None
    tokens: int = 0
    held_out_tokens: int = 0
    skipped_rows: dict[str, int] = Field(default_factory=dict)
    truncated_rows: int = 0
    before: Metrics = Field(default_factory=dict)
    after: Metrics = Field(default_factory=dict)
    blocks: tuple[BlockFit, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    training: Training | None = None


class Report(Record):
    format_version: int = FORMAT_VERSION
    origin: Origin
    plan: Plan
    stages: tuple[Stage, ...]

    @property
    def is_control(self) -> bool:
        """Then the model beside it is the original, trained further."""
        return any(stage.options.get("control") for stage in self.stages)

    def followed_by(self, stage: Stage) -> "Report":
        return self.model_copy(
            update={"stages": (*self.stages, stage), "format_version": FORMAT_VERSION}
        )

    def write(self, folder: Path) -> None:
        (folder / REPORT_NAME).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


class Evaluation(Record):
    format_version: int = FORMAT_VERSION
    task: str
    data: str
    tokens: int
    examples: int
    labelled: int
    skipped_rows: dict[str, int]
    truncated_rows: int
    metrics: Metrics
    intervals: dict[str, tuple[float, float]]
    missed: tuple[str, ...]


def provenance(options: Options) -> dict[str, Any]:
    """The fields of a Stage that let someone repeat it."""
    libraries = {name: metadata.version(name) for name in ("torch", "transformers")}
    return {
        "options": options.model_dump(exclude=_PRIVATE_OPTIONS),
        "versions": {"ffn_surgery": __version__, **libraries},
    }
