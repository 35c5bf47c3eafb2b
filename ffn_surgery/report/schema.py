"""report.json: where a model came from, and what was done to it. It holds no local path."""

import platform
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from ffn_surgery.config import Options
from ffn_surgery.errors import explained, read_versioned
from ffn_surgery.surgery.site import BlockFit, Plan, Record
from ffn_surgery.version import __version__

REPORT_NAME = "report.json"
FORMAT_VERSION = 3

Metrics = dict[str, float]

# Paths, and the user's own text.
_PRIVATE_OPTIONS = {
    *("model", "converted", "original", "out", "base", "evaluation", "push_to_hub"),
    *("data", "prefix", "sample"),
}
_LIBRARIES = "torch", "transformers", "accelerate", "datasets"


class Origin(Record):
    """The original model. A local one has no name or revision. `card` is from its model card."""

    name: str | None
    revision: str | None
    weights_sha256: str
    auto_class: str = "AutoModel"
    card: dict[str, str | list[str]] = Field(default_factory=dict)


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


class SideBySide(Record):
    input: str
    original: str
    converted: str


class _File(Record):
    def write(self, path: Path) -> None:
        """It appears whole."""
        unfinished = path.with_suffix(".unfinished")
        unfinished.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        unfinished.replace(path)


class Provenance(Record):
    """What it takes to repeat a command. `prefixed` says that it had a --prefix."""

    options: dict[str, Any] = Field(default_factory=dict)
    prefixed: bool = False
    versions: dict[str, str] = Field(default_factory=dict)
    data: str | None = None
    fingerprint: str | None = None
    tokens: int = 0
    skipped_rows: dict[str, int] = Field(default_factory=dict)
    truncated_rows: int = 0


class Evaluation(Provenance, _File):
    """`weights_sha256` is of the model that was measured."""

    format_version: int = FORMAT_VERSION
    task: str
    examples: int
    labelled: int
    metrics: Metrics
    intervals: dict[str, tuple[float, float]]
    missed: tuple[str, ...]
    weights_sha256: str | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        with explained(f"Cannot read {path}", "Give a file that `evaluate --json` printed."):
            return cls.model_validate(read_versioned(path, FORMAT_VERSION))


class Stage(Provenance):
    """One command that wrote the model. `before` and `after` share their held-out data."""

    command: Literal["convert", "recover", "export"]
    seconds: float
    processes: int = 1
    held_out_tokens: int = 0
    before: Metrics = Field(default_factory=dict)
    after: Metrics = Field(default_factory=dict)
    blocks: tuple[BlockFit, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    training: Training | None = None
    samples: tuple[SideBySide, ...] = ()
    evaluation: Evaluation | None = None


class Report(_File):
    format_version: int = FORMAT_VERSION
    origin: Origin
    plan: Plan
    stages: tuple[Stage, ...]

    @property
    def is_control(self) -> bool:
        """Then the model beside it is the original, trained further."""
        return any(stage.options.get("control") for stage in self.stages)

    @property
    def last_fit(self) -> Stage:
        return next(stage for stage in reversed(self.stages) if stage.command != "export")

    @property
    def evaluation(self) -> Evaluation | None:
        """The latest, unless the model has been trained since."""
        exports = takewhile(lambda stage: stage.command == "export", reversed(self.stages))
        return next((stage.evaluation for stage in exports if stage.evaluation), None)

    def followed_by(self, stage: Stage) -> "Report":
        return self.model_copy(
            update={"stages": (*self.stages, stage), "format_version": FORMAT_VERSION}
        )


def provenance(options: Options) -> dict[str, Any]:
    """The fields of a Provenance that do not come from the data."""
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {
        "options": options.model_dump(mode="json", exclude=_PRIVATE_OPTIONS),
        "prefixed": bool(getattr(options, "prefix", "")),
        "versions": {"ffn_surgery": __version__, **libraries, "python": platform.python_version()},
    }
