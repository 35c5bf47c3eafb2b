"""The tasks whose examples are rows: all but causal language modelling."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from ffn_surgery.data.columns import LABEL_NAMES, Columns, is_chat
from ffn_surgery.data.files import Row
from ffn_surgery.data.selection import Selection, select_rows
from ffn_surgery.data.sources import open_table, public_name
from ffn_surgery.data.variety import varied_rows
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.progress import log
from ffn_surgery.tasks import inputs
from ffn_surgery.tasks.batch import Corpus, Demand
from ffn_surgery.tasks.drawing import CANNOT_ENCODE, Drawing
from ffn_surgery.tasks.examples import Example, batches, shelved
from ffn_surgery.tasks.layout import Layout, data_needed, find_layout, media_kinds
from ffn_surgery.tasks.long_rows import long_clips, long_texts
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

    @cached_property
    def media(self) -> list[str]:
        return media_kinds(self.subject.probe)

    @cached_property
    def length(self) -> int:
        text = self.config if self.config.is_encoder_decoder else self.config.get_text_config()
        return self.max_length(text, self.tokenizer.model_max_length)

    def read(self, demand: Demand) -> Prepare:
        options = self.options
        if not options.data:
            raise data_needed(self.subject.probe, self.name)
        table = open_table(options, media=bool(self.media))
        layout = find_layout(
            table.columns, self.subject.probe, options, self.target_names, self.text_columns
        )
        shelf = demand.scratch.shelf()
        drawing = Drawing(
            lambda row: [
                replace(example, inputs=shelved(example.inputs, shelf))
                for example in self._encoded(row, layout)
            ]
        )
        rows = drawing.without_blanks(table.rows, () if layout.media else layout.texts)
        selection = select_rows(
            rows,
            layout.inputs,
            options,
            demand.purpose,
            demand.held_out_tokens,
            self._least_tokens(layout),
        )
        held_out = drawing.take(selection.reserve, demand.held_out_tokens)
        train = self._train(drawing, selection, layout, demand)
        self._require_enough(train, held_out, drawing, demand)
        if demand.is_test and layout.target and not (layout.tensors and self.reads_target):
            train = self._with_labels(train, layout.target)
        if demand.is_test and len(drawing.used) < selection.rows_seen:
            log(
                f"Measuring on {len(drawing.used):,} of {selection.rows_seen:,} rows; "
                "--tokens sets that."
            )

        def prepare(model: Any, team: Team) -> Corpus:
            constants = {
                k: v for k, v in self.subject.probe.inputs.items() if not torch.is_tensor(v)
            }
            parts = [train, held_out]
            if not layout.tensors:
                with explained("The original cannot write targets", "Give --target-column."):
                    parts = [self.complete(part, model, team) for part in parts]
                parts[0] = parts[0] if demand.is_test else self.for_fitting(parts[0])
            fitted, kept = (
                batches(part, self.batch_tokens(), constants, options.seed, shelf) for part in parts
            )
            longest = max(fitted, key=lambda batch: batch.tokens / batch.examples)
            cure = "Lower --max-length, and check that the data and the processor suit the model."
            with explained("The model fails on the longest input", cure), torch.no_grad():
                self.predict(model, longest)
            return Corpus(
                fitted, kept, public_name(options.data or ""), drawing.skipped, drawing.truncated
            )

        return prepare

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

    def prefix(self) -> str:
        return self.options.prefix

    def label(self, example: Example) -> Any:
        """What `score` needs, from a reference that is not blank. None if it needs none."""
        return None

    def complete(self, examples: list[Example], model: Any, team: Team) -> list[Example]:
        """Add whatever takes the original to work out."""
        return examples

    def for_fitting(self, examples: list[Example]) -> list[Example]:
        """Add whatever helps a fit, and would only blur a measurement."""
        return examples

    def _least_tokens(self, layout: Layout) -> int:
        """A safe guess at what a row gives besides its text."""
        probe = self.subject.probe
        typical = inputs.example_of(probe, probe.inputs).tokens
        return 1 + typical // 3 if layout.media or layout.tensors else 1

    def _encoded(self, row: Row, layout: Layout) -> list[Example]:
        if layout.tensors:
            example = inputs.tensor_example(self.subject.probe, row, layout.tensors)
            examples = [replace(example, reference=row.get(layout.target or ""))]
        else:
            examples = self.encode(row, layout)
            inputs.require_complete(self.subject.probe, examples[0])
        for example in examples:
            if "input_ids" in example.inputs and not self.media:
                self.checked_ids(example.inputs["input_ids"])
        return examples

    def _train(
        self, drawing: Drawing, selection: Selection, layout: Layout, demand: Demand
    ) -> list[Example]:
        pool = selection.pool
        is_text = not (layout.media or layout.tensors)
        if varied := demand.varied and self.gains_by_variety and is_text:
            columns = [*layout.texts, *filter(None, [layout.target if self.reads_target else None])]
            with explained(*CANNOT_ENCODE):
                pool = varied_rows(pool, columns, self._ids, self.options.tokens)
        train = drawing.take(pool, self.options.tokens)
        total = sum(example.tokens for example in train)
        if total < self.options.tokens and not demand.is_test:
            log(f"The data gives {total:,} of the {self.options.tokens:,} tokens asked for.")
        if demand.is_test or total < demand.least_tokens:
            return train
        reserved = {identity for identity, _ in selection.reserve}
        rows = [row for identity, row in pool if identity not in reserved]
        long = drawing.make_up(self._long_rows(rows[::-1], layout, train), self.long_share * total)
        if varied:
            twos = long_texts(rows[: len(train)][::-1], layout.texts, None, 2)
            long += drawing.make_up(twos, self.twos_share * total)
        # The last rows make way, so the budget holds.
        total += sum(example.tokens for example in long)
        while total - train[-1].tokens >= self.options.tokens and len(train) > 1:
            total -= train.pop().tokens
        return train + long

    def _ids(self, texts: list[str]) -> list[list[int]]:
        texts = [self.prefix() + text for text in texts]
        return self.tokenizer(texts, truncation=True, max_length=self.length).input_ids

    def _long_rows(self, rows: list[Row], layout: Layout, train: list[Example]) -> Iterable[Row]:
        target = layout.target if self.reads_target else None
        if layout.inputs == [layout.media.get("audio")]:
            rate, seconds = inputs.clip_limits(self.subject)
            return long_clips(rows, layout.media["audio"], target, rate, seconds, self.options.seed)
        if layout.media or layout.tensors:
            return ()
        lengths = [example.inputs["input_ids"].shape[-1] for example in train]
        rows_each = 2 * self.length * len(lengths) // sum(lengths)
        return (
            long_texts(rows, layout.texts, target, rows_each) if max(lengths) < self.length else ()
        )

    def _require_enough(
        self, train: list[Example], held_out: list[Example], drawing: Drawing, demand: Demand
    ) -> None:
        skipped = "".join(
            f" {n:,} rows were skipped because {why}." for why, n in drawing.skipped.items()
        )
        total = sum(example.tokens for example in train)
        if total < demand.least_tokens or not (held_out or demand.is_test):
            raise SurgeryError(
                demand.shortfall(total) + skipped,
                "Give more rows that the model can read.",
            )
        if skipped:
            log(skipped.strip())

    def _with_labels(self, examples: list[Example], column: str) -> list[Example]:
        """All the labels or none: a score on those that happened to fit would mislead."""
        try:
            return [
                replace(each, label=self.label(each))
                if each.reference is not None and str(each.reference).strip()
                else each
                for each in examples
            ]
        except SurgeryError as error:
            if self.options.target_column:
                raise
            log(f"Column `{column}` is not used as labels. {error.cause} {error.cure}")
            return examples
