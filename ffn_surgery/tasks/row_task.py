"""The tasks whose examples are rows: all but causal language modelling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import Batch, Example, Probe, Sample
from ffn_surgery.data.columns import LABEL_NAMES, Columns, is_chat
from ffn_surgery.data.dataset import Dataset
from ffn_surgery.data.encoder import Layout, Wanted
from ffn_surgery.data.files import Row
from ffn_surgery.data.labels import LabelColumn, Reading, read_classes
from ffn_surgery.data.sampler import CHARACTERS_PER_TOKEN
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.tasks import augment, inputs, probes, probing, shifts
from ffn_surgery.tasks.inputs import data_needed, find_layout, media_kinds
from ffn_surgery.tasks.samples import row_samples, unnamed
from ffn_surgery.tasks.task import Subject, Task

# By an argument's name, and its number of dimensions.
_SHIFTS = {
    ("pixel_values", 4): shifts.PICTURES,
    ("input_values", 2): shifts.WAVES,
    ("input_values", 3): shifts.SPECTRA,
    ("input_features", 3): shifts.SPECTRA,
    ("input_features", 4): shifts.SPECTRA,
}


class RowTask(Task):
    # The usual names of its columns: of a pair of texts, and of the reference output.
    pair_names: ClassVar[Sequence[tuple[str, str]]] = ()
    target_names: ClassVar[Sequence[str]] = LABEL_NAMES
    # Whether what `describe` says of a row of the data could be published. A transcript could not.
    hides_input: ClassVar[bool] = False
    # Whether it quotes the tokens that the model was fed.
    repeats_input: ClassVar[bool] = False
    reading: Reading

    def __init__(self, subject: Subject, options: DataOptions) -> None:
        super().__init__(subject, options)
        self.media = media_kinds(subject.probe)
        if not options.data:
            raise data_needed(subject.probe, self.name)

    @cached_property
    def length(self) -> int:
        text = self.config if self.config.is_encoder_decoder else self.config.get_text_config()
        return self.max_length(text, self.tokenizer.model_max_length)

    def layout(self, columns: Columns, labelled: bool) -> Layout:
        probe, names = self.subject.probe, self.target_names
        layout = find_layout(columns, probe, self.options, names, self.text_columns)
        if labelled and names and not layout.target:
            raise SurgeryError("The data has no column of labels.", "Give --target-column.")
        return layout

    def examples(self, row: Row, layout: Layout) -> list[Example]:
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

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        # No more of a long text is encoded than could be kept.
        kept, side = 2 * CHARACTERS_PER_TOKEN * self.length, self.tokenizer.truncation_side
        texts = [
            self.prefix() + (text[-kept:] if side == "left" else text[:kept]) for text in texts
        ]
        return self.tokenizer(texts, truncation=True, max_length=self.length).input_ids

    def augmented(
        self, batch: dict[str, Any], layout: Layout, generator: torch.Generator
    ) -> dict[str, Any]:
        """Arrays that the user gave are left alone, since their meaning is not known."""
        new = dict(batch)
        if layout.texts and not layout.media:
            new["input_ids"] = augment.reworded(batch["input_ids"], self.words, generator)
        if "image" in layout.media and getattr(batch.get("pixel_values"), "ndim", 0) == 4:
            # A model that writes may have to read.
            mirrors = not self.predicts_tokens
            new["pixel_values"] = augment.reframed(batch["pixel_values"], mirrors, generator)
        if "audio" in layout.media:
            name = "input_values" if "input_values" in batch else "input_features"
            is_wave = batch[name].ndim == 2 and not self.predicts_tokens
            new[name] = (augment.replayed if is_wave else augment.noised)(batch[name], generator)
        return new

    def _shifts(self, layout: Layout) -> dict[str, probing.Change]:
        def change(name: str, shift: shifts.Shift) -> probing.Change:
            return lambda given, generator: given | {name: shift(given[name], generator)}

        for name, like in self.subject.probe.inputs.items() if layout.media else ():
            if known := _SHIFTS.get((name, getattr(like, "ndim", 0))):
                return {kind: change(name, shift) for kind, shift in known.items()}
        return {}

    def can_be_probed(self, layout: Layout) -> bool:
        return bool(self._shifts(layout) if layout.media else layout.texts)

    def probing(
        self, model: Any, data: Sequence[Batch], layout: Layout, wanted: Wanted
    ) -> list[Batch]:
        changes = [*self._shifts(layout).values()] or [probing.rewording(self, model, data, wanted)]
        return probing.changed_copies(data, changes, wanted)

    def probes(
        self, model: Any, examples: Sequence[Example], layout: Layout, tokens: int
    ) -> list[Probe]:
        if not self.can_be_probed(layout):
            return []
        if layout.media:
            return probes.of_media(self, examples, self._shifts(layout), tokens, self.hides_input)
        layout = self.for_samples(layout)

        def encode(texts: Sequence[str]) -> Example:
            example = self.examples(dict(zip(layout.texts, texts, strict=True)), layout)[0]
            answered = self.answered(model, [example])[0] if example.unanswered else example
            return self.complete(answered, model)

        def show(text: str) -> Sample:
            return self._shown([text], layout)[0]

        return probes.of_text_rows(self, len(layout.texts), tokens, encode, show)

    def typical_tokens(self) -> int:
        return inputs.example_of(self.subject.probe, self.subject.probe.inputs).tokens

    def clip_limits(self) -> tuple[int, float]:
        return inputs.clip_limits(self.subject)

    @torch.no_grad()
    def check(self, model: Any, batches: Sequence[Batch]) -> None:
        cure = "Lower --max-length, and check that the data and the processor suit the model."
        with explained("The model fails on the longest input", cure):
            self.predict(model, max(batches, key=lambda batch: batch.tokens / batch.examples))

    def samples(self, given: Sequence[str], data: Dataset) -> list[Sample]:
        found = self._shown(given, self.for_samples(data.layout))
        return found or unnamed(data.held_out if self.hides_input and data.layout.media else ())

    def _shown(self, given: Sequence[str], layout: Layout) -> list[Sample]:
        # The prefix is private.
        bare = self.options.model_copy(update={"prefix": ""})
        task = type(self)(self.subject, bare) if self.repeats_input else self
        return row_samples(given, layout, task.encode)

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
        reference = row.get(layout.target or "")
        return [inputs.example_of(self.subject.probe, values, reference=reference, **details)]

    def for_samples(self, layout: Layout) -> Layout:
        return replace(layout, target=None)

    def prefix(self) -> str:
        return self.options.prefix

    def choose_reading(self, column: LabelColumn, stray_share: float) -> None:
        given = self.options.labels_are
        self.reading = read_classes(column, self.config.id2label, given, stray_share)
