"""A source whose rows are each an input: texts, pairs, pictures, clips or arrays."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any

import torch

from ffn_surgery.data.batch import Batch, Example, Probe, alike, collate, count_tokens
from ffn_surgery.data.columns import why_blank
from ffn_surgery.data.dataset import (
    CANNOT_ENCODE,
    LARGEST_HELD_OUT_SHARE,
    Dataset,
    Encoded,
    Round,
    Screen,
    digests_of,
    examples_of,
)
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.history import History, UsedRows, cell_digest
from ffn_surgery.data.labels import LabelColumn
from ffn_surgery.data.left_out import HELD_OUT_EARLIER, LeftOut, skipped
from ffn_surgery.data.lines import CHARACTERS_AT_ONCE
from ffn_surgery.data.long_rows import PARTS, long_clips, long_texts
from ffn_surgery.data.sampler import CHARACTERS_PER_TOKEN, Candidate, Drawn
from ffn_surgery.data.sources import DataTable, open_table
from ffn_surgery.data.variety import varied_rows
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.progress import log, progress

_CANNOT_WRITE = "The original cannot write targets", "Give --target-column."
_BAD_LABEL = "their label is not one of the model's"
# A recovery skips these many stray labels. With more, the column has been misread.
_STRAY_SHARE = 0.01
# A longer text may be truncated, so it is not counted on for more.
_LONGEST_TEXT = 1024


class RowDataset(Dataset):
    @cached_property
    def layout(self) -> Layout:
        labelled = self.config.labelled
        return self.world.on_main(lambda: self.task.layout(self._table.columns, labelled))

    def read(self) -> None:
        task, config, world = self.task, self.config, self.world
        # A model that predicts tokens trains on the targets that its batches have anyway.
        trains = config.labelled and not task.predicts_tokens
        scores = (config.is_test or config.scored) and not (
            self.layout.tensors and task.reads_target
        )
        wants_labels, self._has_labels = bool(self.layout.target) and (trains or scores), False
        labels, distinct = LabelColumn(), set[bytes]()
        candidates = self._candidates(labels if wants_labels else None, distinct)
        sampler = self._sample(candidates, config.tokens + config.held_out_tokens)
        if world.is_main:
            del sampler.reserve[max(1, int(len(distinct) * LARGEST_HELD_OUT_SHARE)) :]
        self._reserved = world.on_main(lambda: {drawn.identity for drawn in sampler.reserved()})
        if wants_labels:
            self._choose_reading(labels)

        held, spare, _ = self._hold_out(config.held_out_tokens)
        self.left_out.rows[HELD_OUT_EARLIER] += len(spare)
        self._barred = {key for row in (*held, *spare) for key in row.keys}
        self.held_out = examples_of(held)
        self._answers: dict[tuple[int, ...], Example] = {}
        self._train = self._draw(0, 0, self.left_out)
        parts = self.held_out, self._train
        if faults := [each.label for part in parts for each in part if _is_stray(each)]:
            self._do_without_labels(faults[0])
            self.held_out, self._train = ([replace(e, label=None) for e in part] for part in parts)
        self.used = UsedRows(digests_of(self._train), digests_of(self.held_out))
        if config.is_test:
            fitted = sum(self.history.fitted_row(example.digests) for example in self._train)
            self.fitted_share = fitted / len(self._train)
            if self._end < (rows := self._first.read.items):
                log(f"Measuring on {self._end:,} of {rows:,} rows; --tokens sets that.")

    def first_round(self, model: Any, writers: World) -> Round:
        train, self._train = self._completed(self._train, model, writers), []
        held_out = self._completed(self.held_out, model, writers)
        self._measured = train if self.config.is_test else held_out
        if self.config.calibrates and not self.layout.tensors:
            train = self.task.for_fitting(train)
        self.task.check(model, batches := self._batches(train))
        parts = self.left_out, self._end, self.used, self._batches(held_out)
        return Round(self._augmented(batches, 0), *parts)

    def probes(self, model: Any, tokens: int) -> list[Probe]:
        with explained(*_CANNOT_WRITE):
            return self.task.probes(model, self._measured, self.layout, tokens)

    def later_round(self, number: int, start: int, model: Any, writers: World) -> Round:
        drawn = self._draw(number, start, left_out := LeftOut())
        # Once a run is under way, mending a stray label would cost its checkpoints.
        train = [example for example in drawn if not _is_stray(example)]
        left_out.rows[_BAD_LABEL] += len(drawn) - len(train)
        batches = self._batches(self._completed(train, model, writers, keeps=False))
        return Round(
            self._augmented(batches, number), left_out, self._end, UsedRows(digests_of(train))
        )

    def _augmented(self, batches: list[Batch], number: int) -> list[Batch]:
        """A round with repeats is changed throughout, unless that would falsify its labels."""
        if self.config.labelled or not self._repeats:
            return batches
        rng = Random(self.salt(number))

        def load(batch: Batch, seed: int) -> dict[str, Any]:
            generator = torch.Generator().manual_seed(seed)
            return self.task.augmented(batch.load(), self.layout, generator)

        return [replace(b, load=partial(load, b, rng.getrandbits(63))) for b in batches]

    @cached_property
    def _table(self) -> DataTable:
        rows = 0 if self.config.is_test else self.config.hub_buffer_rows
        return open_table(self.options, bool(self.task.media), self.left_out, buffer_rows=rows)

    def _candidates(self, labels: LabelColumn | None, distinct: set[bytes]) -> Iterator[Candidate]:
        layout, config, seen = self.layout, self.config, 0
        least = self._least_tokens() * CHARACTERS_PER_TOKEN
        longest = max(CHARACTERS_AT_ONCE, CHARACTERS_PER_TOKEN * (self.options.max_length or 0))
        needed, holders = () if layout.media else layout.texts, dict[int, int]()
        for row in self._table.rows:
            # Dropped before the sample is drawn, so that they cannot change it.
            if why := next(filter(None, (why_blank(row, column) for column in needed)), None):
                self.left_out.rows[why] += 1
                continue
            if labels and self.task.has_classes:
                labels.add(row.get(layout.target or ""))
            row, seen = {name: _ends(cell, longest) for name, cell in row.items()}, seen + 1
            cells = [row.get(name) for name in layout.inputs]
            content = whole = b"\0".join(map(_content, cells))
            paths = [cell for cell in cells if isinstance(cell, Path)]
            for path in paths:
                # The first keeps its short name, by which converted models held their rows out.
                if holders.setdefault(hash(_content(path)), hash(path)) != hash(path):
                    whole += b"\0" + os.fsencode(os.path.relpath(path, self.options.data))
            # A test set's repeats count, as they do in its published figures.
            identity = hashlib.sha256(b"%d" % seen if config.is_test else whole).digest()
            if len(distinct) * LARGEST_HELD_OUT_SHARE < config.reserved_tokens:
                distinct.add(identity)
            size = sum(min(len(cell), _LONGEST_TEXT) for cell in cells if isinstance(cell, str))
            sizes = [path.stat().st_size for path in paths if path.is_file()]
            content += _content([row.get(layout.target or ""), *sizes])
            yield Candidate(Drawn(identity, row), identity, size + least, content)

    def _least_tokens(self) -> int:
        """A safe guess at what a row gives besides its text."""
        if not (self.layout.media or self.layout.tensors):
            return 1
        # DINOv2's processor makes images a fifth of the size that its config gives the probe.
        rows = map(self._encode, _numbered(map(dict, self._table.columns.head)))
        first = examples_of(self._take(rows, 1, LeftOut()))
        return 1 + min([self.task.typical_tokens(), *(each.tokens for each in first)]) // 3

    def _digests(self, row: Row) -> tuple[int, ...]:
        """Of its inputs, or of those of the rows that were joined to make it."""
        try:
            parts = row.get(PARTS, [row])
            return tuple(cell_digest(part.get(c)) for part in parts for c in self.layout.inputs)
        except OSError:
            return ()

    def _unfitted(self, history: History) -> Screen:
        return lambda row: None if history.fitted_row(row.digests) else row

    def _was_held_out(self, digests: Sequence[int]) -> bool:
        return bool(digests) and not self.config.is_test and self.history.held_out(digests)

    def _examples(self, row: Row) -> list[Example]:
        examples = []
        for each in super()._examples(row):
            if self._has_labels and each.reference is not None and str(each.reference).strip():
                try:
                    each = replace(each, label=self.task.label(each))
                except SurgeryError as fault:
                    each = replace(each, label=SurgeryError(fault.cause, fault.cure))
            examples.append(each if self.task.reads_target else replace(each, reference=None))
        return examples

    def _choose_reading(self, labels: LabelColumn) -> None:
        try:
            if self.task.has_classes:
                column = self.world.on_main(lambda: labels)
                self.task.choose_reading(column, 0 if self.config.is_test else _STRAY_SHARE)
            self._has_labels = True
        except SurgeryError as fault:
            self._do_without_labels(fault)

    def _do_without_labels(self, fault: SurgeryError) -> None:
        """All the labels or none: a score on those that happened to fit would mislead."""
        if self.options.target_column or self.options.labels_are or self.config.labelled:
            raise fault
        log(f"Column `{self.layout.target}` is not used as labels. {fault.cause} {fault.cure}")

    def _draw(self, number: int, start: int, left_out: LeftOut) -> list[Example]:
        def screen(row: Encoded) -> Encoded | None:
            barred = self._was_held_out(row.digests)
            left_out.rows[HELD_OUT_EARLIER] += barred and not row.drawn.epoch
            return None if barred else row

        config, tokens, places = self.config, self.config.tokens_in(number), self._places()
        rows = self._encoded(self._rows_at(places), config.workers) if places else self._from(start)
        taken = self._take(rows, tokens, left_out, screen, self._barred)
        train, self._repeats = examples_of(taken), any(row.drawn.epoch for row in taken)
        if not number:
            self._require_enough(count_tokens(examples_of(r for r in taken if not r.drawn.epoch)))
        if config.is_test or not train:
            return train
        long = self._long_rows(train, places or range(start, self._end))
        # The last rows make way, so the budget holds.
        total = count_tokens([*train, *long])
        while total - train[-1].tokens >= tokens and len(train) > 1:
            total -= train.pop().tokens
        return train + long

    def _require_enough(self, tokens: int) -> None:
        self._note_amounts(tokens, count_tokens(self.held_out))
        if tokens < self.config.least_tokens or not (self.held_out or self.config.is_test):
            reasons = "".join(f" {line}." for line in skipped("Rows", self.left_out.rows))
            cure = "Give more rows that the model can read."
            raise SurgeryError(self._too_small(tokens) + reasons, cure)
        self.left_out.show_rows()

    @property
    def _varies(self) -> bool:
        is_text = not (self.layout.media or self.layout.tensors)
        return self.config.calibrates and self.task.gains_by_variety and is_text

    @property
    def _fed_target(self) -> str | None:
        return self.layout.target if self.task.reads_target else None

    def _places(self) -> Sequence[int]:
        """For a budget of one round, all the rows that it may use, in their order of use."""
        places = range(0 if self.config.round_tokens else self._first.end)
        if not self._varies:
            return places
        columns = [*self.layout.texts, *filter(None, [self._fed_target])]
        rows = (drawn.row for drawn in self._rows_at(places))

        def order() -> list[int]:
            with explained(*CANNOT_ENCODE):
                return varied_rows(rows, columns, self.task.token_ids, self.config.tokens)

        return self.world.on_main(order)

    def _long_rows(self, train: list[Example], places: Sequence[int]) -> list[Example]:
        task, layout, target, total = self.task, self.layout, self._fed_target, count_tokens(train)

        def unreserved(places: Iterable[int]) -> Iterator[Drawn]:
            return (each for each in self._rows_at(places) if each.identity not in self._reserved)

        def may_join(row: Row) -> bool:
            digests = self._digests(row)
            return digests not in self._barred and not self._was_held_out(digests)

        def made_up(rows: Iterable[Row], share: float) -> list[Example]:
            return examples_of(self._take(self._encoded(_numbered(rows)), share * total, LeftOut()))

        def leading_backwards() -> Iterator[Row]:
            leading = [drawn.place for drawn in islice(unreserved(places), len(train))]
            yield from (drawn.row for drawn in self._rows_at(leading[::-1]))

        rows = filter(may_join, (drawn.row for drawn in unreserved(reversed(places))))
        if layout.inputs == [column := layout.media.get("audio", "")]:
            clips = long_clips(rows, column, target, *task.clip_limits(), self.options.seed)
            share = RECIPE.padded_long_share if task.pads_clips else RECIPE.long_share
            return made_up(clips, share)
        if layout.media or layout.tensors:
            return []
        lengths, long = [example.inputs["input_ids"].shape[-1] for example in train], []
        if max(lengths) < task.length:
            rows_each = 2 * task.length * len(train) // sum(lengths)
            long += made_up(long_texts(rows, layout.texts, target, rows_each), RECIPE.long_share)
        if self._varies and task.has_classes:
            twos = long_texts(leading_backwards(), layout.texts, None, 2)
            long += made_up(twos, RECIPE.twos_share)
        return long

    def _completed(
        self, examples: list[Example], model: Any, writers: World, keeps: bool = True
    ) -> list[Example]:
        if self.layout.tensors:
            return examples
        with explained(*_CANNOT_WRITE):
            silent = [example for example in examples if example.unanswered]
            examples = [example for example in examples if not example.unanswered]
            examples += self._answered(silent, model, writers, keeps)
            return [self.task.complete(example, model) for example in examples]

    def _batches(self, examples: list[Example]) -> list[Batch]:
        return collate(examples, self.task.batch_tokens(), self.task.constants, self.options.seed)

    def _answered(
        self, silent: list[Example], model: Any, writers: World, keeps: bool
    ) -> list[Example]:
        """Writing costs many passes, so a row's target is written once. Only the first round
        `keeps` its own for later ones, since a run that resumes makes no other round again.
        """

        def answer(advance: Any, group: list[Example]) -> list[Example]:
            advance(1)
            return [example.stored(self.folder) for example in self.task.answered(model, group)]

        known, new, again = dict(self._answers), list[Example](), list[Example]()
        for example in silent:
            is_repeat = self._repeats and example.digests in known
            (again if is_repeat else new).append(example)
            known.setdefault(example.digests, example)
        written = []
        if groups := list(alike(new, self.task.writes_at_once * self.options.batch_tokens)):
            with progress("Writing targets", len(writers.shard(groups))) as advance:
                written = [*chain(*writers.map(partial(answer, advance), groups))]
        known |= zip((example.digests for example in chain(*groups)), written, strict=True)
        if keeps and self._repeats:
            self._answers = known
        return written + [known[example.digests] for example in again]


def _numbered(rows: Iterable[Row]) -> Iterator[Drawn]:
    return (Drawn(b"%d" % index, row) for index, row in enumerate(rows))


def _is_stray(example: Example) -> bool:
    return isinstance(example.label, SurgeryError)


def _ends(cell: Any, kept: int) -> Any:
    """A tokenizer may truncate at either end."""
    return cell[:kept] + cell[-kept:] if isinstance(cell, str) and len(cell) > 2 * kept else cell


def _content(cell: Any) -> bytes:
    if isinstance(cell, Path):
        # The same wherever the folder lies.
        return "/".join(cell.parts[-2:]).encode(errors="replace")
    if isinstance(cell, dict) and cell.get("bytes"):
        return bytes(cell["bytes"])
    return str(cell).encode(errors="replace")
