"""The tasks whose examples are rows: all but causal language modelling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from ffn_surgery.data.columns import LABEL_NAMES, Columns, is_chat
from ffn_surgery.data.files import Row
from ffn_surgery.errors import SurgeryError
from ffn_surgery.tasks import inputs
from ffn_surgery.tasks.batch import Demand
from ffn_surgery.tasks.examples import Example
from ffn_surgery.tasks.labels import LabelColumn, Reading, read_classes
from ffn_surgery.tasks.layout import Layout, data_needed, media_kinds
from ffn_surgery.tasks.row_reader import RowReader
from ffn_surgery.tasks.task import Prepare, Task
from ffn_surgery.team import Team


class RowTask(Task):
    # The usual names of its columns: of a pair of texts, and of the reference output.
    pair_names: ClassVar[Sequence[tuple[str, str]]] = ()
    target_names: ClassVar[Sequence[str]] = LABEL_NAMES
    # Whether the reference is fed to the model, as a decoder's is.
    reads_target: ClassVar[bool] = False
    # The share of the tokens that is short rows run together.
    long_share: ClassVar[float] = 0.05
    # Whether a fit gains by the most varied rows. An embedder loses: its short rows err the most.
    gains_by_variety: ClassVar[bool] = False
    # The share of such a fit's tokens that is rows run together in twos.
    twos_share: ClassVar[float] = 0.0
    # Whether what `describe` says of a row of the data could be published. A transcript could not.
    hides_input: ClassVar[bool] = False
    # Whether it quotes the tokens that the model was fed.
    repeats_input: ClassVar[bool] = False
    # Whether its labels are classes. Then `reading` is chosen before any label is asked for.
    has_classes: ClassVar[bool] = False
    reading: Reading

    @cached_property
    def media(self) -> list[str]:
        return media_kinds(self.subject.probe)

    @cached_property
    def length(self) -> int:
        text = self.config if self.config.is_encoder_decoder else self.config.get_text_config()
        return self.max_length(text, self.tokenizer.model_max_length)

    def read(self, demand: Demand) -> Prepare:
        if not self.options.data:
            raise data_needed(self.subject.probe, self.name)
        return RowReader(self, demand).corpus

    def batch_tokens(self) -> int:
        return self.options.batch_tokens

    def text_columns(self, columns: Columns, taken: list[str | None]) -> tuple[str, ...]:
        options = self.options
        if options.pair_column and not self.pair_names:
            raise SurgeryError(
                f"A model for {self.name} takes no pairs.", "Leave out --pair-column."
            )
        if pair := columns.choose(options.pair_column, "--pair-column"):
            return columns.text(options.text_column, [*taken, pair]), pair
        for names in () if options.text_column else self.pair_names:
            first, second = map(columns.find, names)
            if first and second:
                return first, second
        return (columns.text(options.text_column, taken),)

    def encode(self, row: Row, layout: Layout) -> list[Example]:
        """The examples that a row gives. It raises Unusable if it gives none."""
        values, truncated = inputs.media_inputs(self.subject, row, layout)
        texts = tuple(inputs.cell_text(row, column, self.tokenizer) for column in layout.texts)
        encoding = None
        if texts:
            texts = (self.prefix() + texts[0], *texts[1:])
            # A chat template has put in the special tokens already.
            special = not is_chat(row[layout.texts[0]])
            encoding, cut = inputs.text_inputs(
                self.tokenizer, texts, self.length, add_special_tokens=special
            )
            values, truncated = values | dict(encoding), truncated or cut
        details = {"truncated": truncated, "encoding": encoding, "texts": texts}
        return [
            inputs.example_of(
                self.subject.probe, values, reference=row.get(layout.target or ""), **details
            )
        ]

    def for_samples(self, layout: Layout) -> Layout:
        return replace(layout, target=None)

    def encode_sample(self, row: Row, layout: Layout) -> list[Example]:
        if not self.repeats_input:
            return self.encode(row, layout)
        # The prefix is private.
        return type(self)(self.subject, self.options.model_copy(update={"prefix": ""})).encode(
            row, layout
        )

    def prefix(self) -> str:
        return self.options.prefix

    def choose_reading(self, column: LabelColumn, stray_share: float) -> None:
        given = self.options.labels_are
        self.reading = read_classes(column, self.config.id2label, given, stray_share)

    def label(self, example: Example) -> Any:
        """What `score` needs, from a reference that is not blank. None if it needs none."""
        return None

    def complete(self, examples: list[Example], model: Any, team: Team) -> list[Example]:
        """Add whatever takes the original to work out."""
        return examples

    def for_fitting(self, examples: list[Example]) -> list[Example]:
        """Add whatever helps a fit, and would only blur a measurement."""
        return examples
