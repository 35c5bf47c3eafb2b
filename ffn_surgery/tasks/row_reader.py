"""Read the rows that a command wants of its data, and make batches of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from ffn_surgery.data.files import Row
from ffn_surgery.data.history import Digests, UsedRows
from ffn_surgery.data.left_out import HELD_OUT_EARLIER, REPEAT, LeftOut, skipped
from ffn_surgery.data.sample import CHARACTERS_AT_ONCE, CHARACTERS_PER_TOKEN
from ffn_surgery.data.selection import Drawn, select_rows
from ffn_surgery.data.sources import DataTable, open_table, public_name
from ffn_surgery.data.variety import varied_rows
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.progress import log
from ffn_surgery.tasks import inputs
from ffn_surgery.tasks.batch import Batch, Corpus, Demand
from ffn_surgery.tasks.drawing import CANNOT_ENCODE, Drawing
from ffn_surgery.tasks.examples import Example, batches, shelved
from ffn_surgery.tasks.labels import LabelColumn
from ffn_surgery.tasks.layout import find_layout
from ffn_surgery.tasks.long_rows import long_clips, long_texts
from ffn_surgery.tasks.samples import Sample, row_samples, unnamed
from ffn_surgery.tasks.task import TokenTask
from ffn_surgery.team import Team

if TYPE_CHECKING:
    from ffn_surgery.tasks.row_task import RowTask

_BAD_LABEL = "their label is not one of the model's"
# A recovery skips these many stray labels. With more, the column has been misread.
_STRAY_SHARE = 0.01


def _tokens(examples: Iterable[Example]) -> int:
    return sum(example.tokens for example in examples)


def _digests(examples: Iterable[Example]) -> Digests:
    return Digests(digest for example in examples for digest in example.digests)


class RowReader:
    """Making one reads the data and checks it. `corpus` does what needs the original."""

    def __init__(self, task: RowTask, demand: Demand) -> None:
        self.task, self.demand, self.options = task, demand, task.options
        self.probe, self.shelf = task.subject.probe, demand.scratch.shelf()
        self._left_out, self._labels = LeftOut(), LabelColumn()
        self.layout = layout = demand.readers.first(
            lambda: find_layout(
                self._table.columns, self.probe, self.options, task.target_names, task.text_columns
            )
        )
        if demand.labelled and task.target_names and not layout.target:
            raise SurgeryError("The data has no column of labels.", "Give --target-column.")
        self.samples: list[Sample] = []
        if demand.samples is not None:
            self.samples = row_samples(demand.samples, task.for_samples(layout), task.encode_sample)
        deal, files = demand.deal(self.options.tokens), None if demand.is_test else set[Any]()
        self.drawing = Drawing(self._encoded, layout.inputs, self._left_out.rows, files=files)
        least = demand.readers.first(self._least_tokens)
        self.deck = select_rows(
            self._rows(), layout.inputs, layout.target, self.options, deal, least
        )
        self.drawing.skipped[REPEAT] += self.deck.repeats
        self.held_out = self._hold_out()
        self._reserved, self._held_out_files = frozenset(self.drawing.used), frozenset(files or ())
        if demand.round_tokens:
            pool, self.train = self._dealt(self.drawing, 0, deal.tokens)
        else:
            pool = self._in_order_of_use(self.deck.items(0, self.deck.first_stretch))
            self.train = self.drawing.take(pool, deal.tokens, self._objection)
        self.taken, total = len(pool), _tokens(self.train)
        if total < deal.tokens and not demand.is_test:
            log(f"The data gives {total:,} of the {self.options.tokens:,} tokens asked for.")
        if not demand.is_test and total >= demand.least_tokens:
            self.train = self._with_long_rows(self.train, pool, deal.tokens)
        self._require_enough()
        self._attach_labels()
        if demand.is_test and (used := len(self.drawing.used)) < (
            seen := self.deck.first_read.items
        ):
            log(f"Measuring on {used:,} of {seen:,} rows; --tokens sets that.")
        if task.hides_input and layout.media and not self.samples:
            self.samples = unnamed(self.held_out)

    def corpus(self, model: Any, team: Team) -> Corpus:
        fits_blocks = not (self.demand.is_test or self.demand.round_tokens)
        train = self._batches(self.train, model, team, fits_blocks)
        held_out = self._batches(self.held_out, model, team)
        longest = max(train, key=lambda batch: batch.tokens / batch.examples)
        cure = "Lower --max-length, and check that the data and the processor suit the model."
        with explained("The model fails on the longest input", cure), torch.no_grad():
            self.task.predict(model, longest)
        measured = self.train if self.demand.is_test else self.held_out
        fitted = sum(self.demand.history.fitted_row(example.digests) for example in measured)
        rows = UsedRows(_digests(self.train), _digests(self.held_out))
        self.train = self.held_out = []
        return Corpus(
            train,
            held_out,
            self._source,
            self.drawing.skipped,
            self.drawing.truncated,
            self.deck,
            self.taken,
            partial(self._later, model, team),
            self.samples,
            self._left_out.files,
            str(self.deck.first_read),
            rows,
            fitted / len(measured),
        )

    def _hold_out(self) -> list[Example]:
        """Rows that no stage was fitted on, if there are any."""
        demand, drawing, reserve = self.demand, self.drawing, self.deck.reserve
        fingerprint = str(self.deck.first_read)
        measured, earlier = demand.history.held_out_tokens(fingerprint, demand.held_out_tokens)
        if demand.history.knows_rows_of(fingerprint):
            measured, earlier = demand.held_out_tokens, 0
        unfitted: Iterable[Drawn] = reserve
        if demand.history.stages:
            unfitted = (d for d in reserve if not demand.history.fitted_row(drawing.digests(d.row)))
        held_out = drawing.take(unfitted, measured) or drawing.take(reserve, measured)
        if not demand.is_test:
            spare = drawing.take(reserve, earlier - _tokens(held_out))
            drawing.skipped[HELD_OUT_EARLIER] += len({example.digests for example in spare})
        demand.note_held_out(fingerprint, _tokens(held_out))
        return held_out

    def _objection(self, digests: Sequence[int]) -> str | None:
        trains = not self.demand.is_test
        return HELD_OUT_EARLIER if trains and self.demand.history.held_out(digests) else None

    def _later(self, model: Any, team: Team, round_: int, start: int, tokens: int) -> Corpus:
        used, files = set(self._reserved), set(self._held_out_files)
        drawing = Drawing(self._encoded, self.layout.inputs, used=used, files=files)
        pool, train = self._dealt(drawing, start, tokens)
        train = train and self._with_long_rows(train, pool, tokens)
        if self._wants_labels:
            train = [each for example in train for each in self._if_labelled(example, drawing)]
        counts = drawing.skipped, drawing.truncated
        made = self._batches(train, model, team)
        return Corpus(
            made, [], self._source, *counts, taken=start + len(pool), rows=UsedRows(_digests(train))
        )

    @cached_property
    def _table(self) -> DataTable:
        return open_table(self.options, bool(self.task.media), self._left_out)

    @property
    def _source(self) -> str:
        return public_name(self.options.data or "")

    @property
    def _varies(self) -> bool:
        is_text = not (self.layout.media or self.layout.tensors)
        return self.demand.varied and self.task.gains_by_variety and is_text

    @property
    def _fed_target(self) -> str | None:
        return self.layout.target if self.task.reads_target else None

    def _rows(self) -> Iterator[Row]:
        needed = () if self.layout.media else self.layout.texts
        reads_labels = self._wants_labels and self.task.has_classes
        kept = max(CHARACTERS_AT_ONCE, CHARACTERS_PER_TOKEN * (self.options.max_length or 0))
        for row in self.drawing.without_blanks(self._table.rows, needed):
            if reads_labels:
                self._labels.add(row.get(self.layout.target or ""))
            # A tokenizer may truncate at either end.
            yield row | {
                name: cell[:kept] + cell[-kept:]
                for name, cell in row.items()
                if isinstance(cell, str) and len(cell) > 2 * kept
            }

    def _least_tokens(self) -> int:
        """A safe guess at what a row gives besides its text."""
        if not (self.layout.media or self.layout.tensors):
            return 1
        # DINOv2's processor makes images a fifth of the size that its config gives the probe.
        first = self.drawing.make_up(self._table.columns.head, 1)
        typical = inputs.example_of(self.probe, self.probe.inputs)
        return 1 + min(example.tokens for example in (typical, *first)) // 3

    def _encoded(self, row: Row) -> list[Example]:
        if self.layout.tensors:
            example = inputs.tensor_example(self.probe, row, self.layout.tensors)
            examples = [replace(example, reference=row.get(self.layout.target or ""))]
        else:
            examples = self.task.encode(row, self.layout)
            inputs.require_complete(self.probe, examples[0])
        for example in examples:
            if "input_ids" in example.inputs and not self.task.media:
                self.task.checked_ids(example.inputs["input_ids"])
        return [replace(each, inputs=shelved(each.inputs, self.shelf)) for each in examples]

    def _dealt(
        self, drawing: Drawing, start: int, tokens: int
    ) -> tuple[list[Drawn], list[Example]]:
        """The rows from this place on that it takes to give these tokens, and their examples."""
        pool: list[Drawn] = []

        def noted() -> Iterator[Drawn]:
            for drawn in self.deck.starting_at(start):
                pool.append(drawn)
                yield drawn

        return pool, drawing.take(noted(), tokens, self._objection)

    def _in_order_of_use(self, pool: list[Drawn]) -> list[Drawn]:
        def ids(texts: list[str]) -> list[list[int]]:
            texts = [self.task.prefix() + text for text in texts]
            return self.task.tokenizer(
                texts, truncation=True, max_length=self.task.length
            ).input_ids

        if not self._varies:
            return pool
        columns = [*self.layout.texts, *filter(None, [self._fed_target])]
        with explained(*CANNOT_ENCODE):
            return varied_rows(pool, columns, ids, self.options.tokens)

    def _with_long_rows(
        self, train: list[Example], pool: list[Drawn], tokens: int
    ) -> list[Example]:
        task, total = self.task, _tokens(train)
        reserved = {identity for identity, _ in self.deck.reserve}
        rows = [row for identity, row in pool if identity not in reserved]
        joined = self._long_rows(filter(self._may_join, rows[::-1]), train)
        long = self.drawing.make_up(joined, task.long_share * total)
        if self._varies:
            twos = long_texts(rows[: len(train)][::-1], self.layout.texts, None, 2)
            long += self.drawing.make_up(twos, task.twos_share * total)
        # The last rows make way, so the budget holds.
        total += _tokens(long)
        while total - train[-1].tokens >= tokens and len(train) > 1:
            total -= train.pop().tokens
        return train + long

    def _may_join(self, row: Row) -> bool:
        digests = self.drawing.digests(row)
        return digests not in self._held_out_files and not self._objection(digests)

    def _long_rows(self, rows: Iterable[Row], train: list[Example]) -> Iterable[Row]:
        layout, target = self.layout, self._fed_target
        if layout.inputs == [layout.media.get("audio")]:
            rate, seconds = inputs.clip_limits(self.task.subject)
            return long_clips(rows, layout.media["audio"], target, rate, seconds, self.options.seed)
        if layout.media or layout.tensors:
            return ()
        length, lengths = self.task.length, [each.inputs["input_ids"].shape[-1] for each in train]
        rows_each = 2 * length * len(lengths) // sum(lengths)
        return long_texts(rows, layout.texts, target, rows_each) if max(lengths) < length else ()

    def _batches(
        self, examples: list[Example], model: Any, team: Team, for_fitting: bool = False
    ) -> list[Batch]:
        task = self.task
        if not self.layout.tensors:
            with explained("The original cannot write targets", "Give --target-column."):
                examples = task.complete(examples, model, team)
            examples = task.for_fitting(examples) if for_fitting else examples
        constants = self.probe.constants
        return batches(examples, task.batch_tokens(), constants, self.options.seed, self.shelf)

    def _require_enough(self) -> None:
        demand, total = self.demand, _tokens(self.train)
        reasons = "".join(f" {line}." for line in skipped("Rows", self._left_out.rows))
        if total < demand.least_tokens or not (self.held_out or demand.is_test):
            raise SurgeryError(
                demand.shortfall(total) + reasons, "Give more rows that the model can read."
            )
        self._left_out.show_rows()

    @property
    def _wants_labels(self) -> bool:
        task, demand = self.task, self.demand
        # A model that predicts tokens trains on the targets that its batches have anyway.
        trains = demand.labelled and not isinstance(task, TokenTask)
        scores = demand.is_test and not (self.layout.tensors and task.reads_target)
        return bool(self.layout.target) and (trains or scores)

    def _labelled(self, example: Example) -> Example:
        is_blank = example.reference is None or not str(example.reference).strip()
        return example if is_blank else replace(example, label=self.task.label(example))

    def _attach_labels(self) -> None:
        """All the labels or none: a score on those that happened to fit would mislead."""
        if not self._wants_labels:
            return
        try:
            if self.task.has_classes:
                column = self.demand.readers.first(lambda: self._labels)
                self.task.choose_reading(column, 0 if self.demand.is_test else _STRAY_SHARE)
            parts = self.train, self.held_out
            self.train, self.held_out = ([*map(self._labelled, part)] for part in parts)
        except SurgeryError as error:
            if self.options.target_column or self.options.labels_are or self.demand.labelled:
                raise
            log(f"Column `{self.layout.target}` is not used as labels. {error.cause} {error.cure}")

    def _if_labelled(self, example: Example, drawing: Drawing) -> list[Example]:
        """Once a run is under way, mending a stray label would cost its checkpoints."""
        try:
            return [self._labelled(example)]
        except SurgeryError:
            drawing.skipped[_BAD_LABEL] += 1
            return []
