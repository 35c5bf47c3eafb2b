"""What a stream needs of a task: how a row becomes a model's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Generator

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import Batch, Example, Probe
from ffn_surgery.data.columns import Columns
from ffn_surgery.data.files import Row
from ffn_surgery.data.labels import LabelColumn
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.step_cache import StepCache


@dataclass(frozen=True)
class Layout:
    """Which columns hold what. `media` maps `image` or `audio` to a column."""

    texts: tuple[str, ...] = ()
    media: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    tensors: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[str]:
        return [*self.texts, *self.media.values(), *self.tensors]


class Wanted(NamedTuple):
    """So many probing tokens, which follow from `salt`. Written ones may serve `passes` times."""

    tokens: int
    passes: int
    salt: str
    writers: World
    cache: StepCache


class Encoder(ABC):
    # Whether its rows are running text, to be packed into windows that start with `opening`.
    packs_text: ClassVar[bool] = False
    opening: Sequence[int] = ()
    # Whether the reference is fed to the model, as a decoder's is, and whether it is predicted.
    reads_target: ClassVar[bool] = False
    predicts_tokens: ClassVar[bool] = False
    # Whether its labels are classes. Then `choose_reading` comes before any label is asked for.
    has_classes: ClassVar[bool] = False
    # Whether a fit gains by the most varied rows. An embedder loses: its short rows err the most.
    gains_by_variety: ClassVar[bool] = False
    pads_clips: ClassVar[bool] = False
    # How many batches' worth of missing targets the original can write at once.
    writes_at_once: ClassVar[int] = 0

    options: DataOptions
    # The kinds that it reads, and the arguments that every batch is given.
    media: Sequence[str] = ()
    constants: dict[str, Any]

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def length(self) -> int:
        """Of the longest input, in tokens."""

    @abstractmethod
    def examples(self, row: Row, layout: Layout) -> list[Example]:
        """Those that a row gives. It raises Unusable if it gives none."""

    @abstractmethod
    def token_ids(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def check(self, model: Any, batches: Sequence[Batch]) -> None:
        """Find now what would fail late."""

    @abstractmethod
    def probing(
        self, model: Any, data: Sequence[Batch], layout: Layout, wanted: Wanted
    ) -> list[Batch]:
        """Batches to fit on, unlike those of the `data`."""

    @abstractmethod
    def probes(
        self, model: Any, examples: Sequence[Example], layout: Layout, tokens: int
    ) -> list[Probe]:
        """Inputs to measure on, unlike the `examples`."""

    def can_be_probed(self, layout: Layout) -> bool:
        return True

    def layout(self, columns: Columns, labelled: bool) -> Layout:
        return Layout(("text",))

    def batch_tokens(self) -> int:
        return self.options.batch_tokens

    def typical_tokens(self) -> int:
        """Of one picture, clip or row of arrays."""
        raise NotImplementedError

    def clip_limits(self) -> tuple[int, float]:
        """The sampling rate, and the longest clip in seconds."""
        raise NotImplementedError

    def choose_reading(self, column: LabelColumn, stray_share: float) -> None:
        raise NotImplementedError

    def label(self, example: Example) -> Any:
        """What the metrics need, from a reference that is not blank. None if they need none."""
        return None

    def answered(self, model: Any, examples: Sequence[Example]) -> list[Example]:
        """Those that were `unanswered`, with the original's own output as their target."""
        raise NotImplementedError

    def complete(self, example: Example, model: Any) -> Example:
        """With whatever takes the original to work out."""
        return example

    def augmented(
        self, batch: dict[str, Any], layout: Layout, generator: Generator
    ) -> dict[str, Any]:
        """Other inputs of the same shapes, for a batch whose rows have been trained on before."""
        return batch

    def for_fitting(self, examples: list[Example]) -> list[Example]:
        """With whatever helps a fit, and would only blur a measurement."""
        return examples
