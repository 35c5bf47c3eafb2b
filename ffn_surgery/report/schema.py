"""report.json: where a model came from, and what was done to it. It holds no local path."""

import platform
import secrets
from importlib import metadata
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from ffn_surgery.config import SOURCES, Options
from ffn_surgery.data.stream import SourceUse
from ffn_surgery.errors import explained, read_versioned
from ffn_surgery.runtime.ownership import write_whole
from ffn_surgery.surgery.site import BlockFit, Plan, Record
from ffn_surgery.version import __version__

REPORT_NAME = "report.json"
FORMAT_VERSION = 3

type Metrics = dict[str, float]

# Paths, and the user's own text.
_PRIVATE_OPTIONS = {
    *("model", "converted", "original", "out", "base", "evaluation", "push_to_hub"),
    *("data", "prefix", "sample", SOURCES),
}
# Public test sets share a few rows with their training sets.
_MOST_FITTED_IN_A_TEST = 0.05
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
    """How a recovery ran. The layout is that of its last start.

    The defaults are those of a run that began before 0.9.0. `learning_rate` is a typical matrix's.
    """

    layout: Literal["one process", "DDP", "FSDP2"]
    precision: Literal["float32", "bfloat16"]
    steps: int = 0
    batches_per_step: int
    learning_rate: float
    optimizer: Literal["Adam", "SOAP"] = "Adam"
    trial_steps: int = 0
    gradient_limit: float = 1.0
    gradient_floor: float = 1e-8


class SideBySide(Record):
    input: str
    original: str
    converted: str


class Difference(SideBySide):
    """The input of a probe at which the two models are furthest apart, and by how much."""

    probe: str
    distance: float


class _File(Record):
    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=2).encode() + b"\n")


class Provenance(Record):
    """What it takes to repeat a command. `prefixed` says that it had a --prefix.

    `fitted_share` is how much of what it measured on is known to have been fitted on. `breadth`
    is the share of its tokens that probed what the data lacks. One source alone has no `sources`.

    A converted model `without_original` was measured alone, or in a recovery against its start.
    """

    options: dict[str, Any] = Field(default_factory=dict)
    prefixed: bool = False
    versions: dict[str, str] = Field(default_factory=dict)
    data: str | None = None
    fingerprint: str | None = None
    sources: tuple[SourceUse, ...] = ()
    breadth: float = 0.0
    tokens: int = 0
    skipped_rows: dict[str, int] = Field(default_factory=dict)
    skipped_files: dict[str, int] = Field(default_factory=dict)
    truncated_rows: int = 0
    fitted_share: float = 0.0
    differences: tuple[Difference, ...] = ()
    missed: tuple[str, ...] = ()
    without_original: bool = False


class Evaluation(Provenance, _File):
    """`weights_sha256` is of the model that was measured. `overlap_checked` says that the data was
    compared with every row that it was fitted on. It `is_tuned` if it was trained to be unlike its
    original.
    """

    format_version: int = FORMAT_VERSION
    task: str
    examples: int
    labelled: int
    metrics: Metrics
    intervals: dict[str, tuple[float, float]]
    weights_sha256: str | None = None
    overlap_checked: bool = False
    is_tuned: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        with explained(f"Cannot read {path}", "Give a file that `evaluate --json` printed."):
            return cls.model_validate(read_versioned(path, FORMAT_VERSION))


class Stage(Provenance):
    """One command that wrote the model. `before` and `after` share their held-out data.

    `weights_sha256` is of what it wrote. `weights_changed` says that what it began with was not
    what the stage before had written. `run_id` names the private record of its rows.
    `allocation_gain` is the share of the distance that --allocate is predicted to save.
    """

    command: Literal["convert", "recover", "export"]
    run_id: str | None = Field(None, pattern=r"^[0-9a-f]+$")
    weights_sha256: str | None = None
    weights_changed: bool = False
    seconds: float
    processes: int = 1
    held_out_tokens: int = 0
    before: Metrics = Field(default_factory=dict)
    after: Metrics = Field(default_factory=dict)
    blocks: tuple[BlockFit, ...] = ()
    allocation_gain: float | None = None
    curve: tuple[CurvePoint, ...] = ()
    training: Training | None = None
    recipe: dict[str, Any] = Field(default_factory=dict)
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
    def missed(self) -> tuple[str, ...]:
        """The limits that the command which wrote it did not meet."""
        return self.stages[-1].missed

    @property
    def last_fit(self) -> Stage:
        return next(stage for stage in reversed(self.stages) if stage.command != "export")

    @property
    def evaluation(self) -> Evaluation | None:
        """The latest, unless the model has been trained since."""
        exports = takewhile(lambda stage: stage.command == "export", reversed(self.lineage))
        return next((stage.evaluation for stage in exports if stage.evaluation), None)

    @property
    def lineage(self) -> tuple[Stage, ...]:
        """The stages since something else last changed the weights. Earlier figures are void."""
        changes = [index for index, stage in enumerate(self.stages) if stage.weights_changed]
        return self.stages[max(changes, default=0) :]

    def is_of_other_weights(self, weights_sha256: str) -> bool:
        """Releases before 0.7.0 did not record theirs."""
        return self.stages[-1].weights_sha256 not in (None, weights_sha256)

    def is_tuned(self, weights_sha256: str) -> bool:
        """Whether these weights were last trained by something else, or on labels alone."""
        fit = self.last_fit
        is_ours = fit in self.lineage and not self.is_of_other_weights(weights_sha256)
        return fit.without_original or not is_ours

    def checked(self, evaluation: Evaluation) -> Evaluation:
        """Where rows could not be compared, the training data is still known by its fingerprint."""
        fitted = {each.fingerprint for stage in self.stages for each in stage.sources or [stage]}
        tested = {each.fingerprint for each in evaluation.sources or [evaluation]} - {None}
        if evaluation.overlap_checked or fitted.isdisjoint(tested):
            return evaluation
        return evaluation.model_copy(update={"fitted_share": 1.0})

    def is_a_test(self, evaluation: Evaluation) -> bool:
        return self.checked(evaluation).fitted_share <= _MOST_FITTED_IN_A_TEST

    def written_as(self, weights_sha256: str) -> "Report":
        last = self.stages[-1].model_copy(update={"weights_sha256": weights_sha256})
        return self.model_copy(update={"stages": (*self.stages[:-1], last)})

    def followed_by(self, stage: Stage) -> "Report":
        return self.model_copy(
            update={"stages": (*self.stages, stage), "format_version": FORMAT_VERSION}
        )


def new_run_id() -> str:
    return secrets.token_hex(6)


def provenance(options: Options) -> dict[str, Any]:
    """The fields of a Provenance that do not come from the data."""
    # A checkout runs without `datasets`, on files that need none.
    libraries = {name: metadata.version(name) for name in _LIBRARIES if find_spec(name)}
    public = options.model_dump(mode="json", exclude=_PRIVATE_OPTIONS)
    if sources := getattr(options, SOURCES, ()):
        hidden = ({"prefix": "PREFIX"} if each.prefix else {} for each in sources)
        public[SOURCES] = [each.settings | own for each, own in zip(sources, hidden, strict=True)]
    return {
        "options": public,
        "prefixed": bool(getattr(options, "prefix", "")),
        "versions": {"ffn_surgery": __version__, **libraries, "python": platform.python_version()},
    }
