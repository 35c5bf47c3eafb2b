"""Token classification: a class for each position, such as a named entity's tag."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.data.batch import NO_TARGET, Batch, Example
from ffn_surgery.data.columns import Columns
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.left_out import EMPTY
from ffn_surgery.data.media import Unusable
from ffn_surgery.errors import SurgeryError
from ffn_surgery.tasks.classification import micro_f1
from ffn_surgery.tasks.inputs import example_of, text_inputs
from ffn_surgery.tasks.losses import Labels, class_labels
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.statistics import Statistics, kappa, ratio
from ffn_surgery.tasks.task import PositionClasses, labelled

_HAS_POSITION = re.compile(r"O$|[BIES]-")
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]$""", re.DOTALL)


class Tagging(RowTask, PositionClasses):
    name = "token classification"
    target_names = "ner_tags", "tags", "labels", "label"
    repeats_input = has_classes = True

    def text_columns(self, columns: Columns, taken: list[str | None]) -> tuple[str, ...]:
        words = None if self.options.text_column else columns.find("tokens", "words")
        return (words,) if words else super().text_columns(columns, taken)

    def encode(self, row: Row, layout: Layout) -> list[Example]:
        words = row.get(layout.texts[0]) if layout.texts else None
        if isinstance(words, str) and _PRINTED_LIST.match(words):
            raise SurgeryError(
                f"Column `{layout.texts[0]}` holds lists of words that were saved as text.",
                "Save the rows as JSON Lines or Parquet, which keep a list as a list.",
            )
        if not isinstance(words, list):
            (example,) = super().encode(row, layout)
        elif not words:
            raise Unusable(EMPTY)
        else:
            encoding, cut = text_inputs(
                self.tokenizer, (words,), self.length, is_split_into_words=True
            )
            details = {"truncated": cut, "encoding": encoding, "texts": (words,)}
            example = example_of(
                self.subject.probe, encoding, reference=row.get(layout.target or ""), **details
            )
        if not layout.texts:
            return [example]
        return [
            replace(example, mask=torch.ones_like(example.inputs["input_ids"][0], dtype=torch.bool))
        ]

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        def tagged(example: Example) -> str:
            classes = self.predict(model, self.alone(example)).argmax(-1).tolist()
            ids, special = example.inputs["input_ids"][0].tolist(), self.tokenizer.all_special_ids
            pairs = zip(ids, classes, strict=True)
            tags = [(i, self.config.id2label[c]) for i, c in pairs if i not in special]
            return "; ".join(
                f"{self.tokenizer.decode(i).strip()}: {tag}" for i, tag in tags if tag != "O"
            )

        return [] if self.media else [*map(tagged, examples)]

    def label(self, example: Example) -> Any:
        """The position of each word's first token, and its class."""
        words, tags = [*example.texts, None][0], example.reference
        if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)):
            raise SurgeryError(
                "A row does not have one tag for each word.",
                "Give lists of words and of tags, of one length.",
            )
        starts = {word: at for at, word in reversed(list(enumerate(example.encoding.word_ids())))}
        classes = ((starts.get(word), self.reading.index(tag)) for word, tag in enumerate(tags))
        return [pair for pair in classes if None not in pair]

    def labels(self, batch: Batch) -> Labels | None:
        if batch.mask is None:
            return None
        classes = torch.full(batch.mask.shape, NO_TARGET)
        for row, label in zip(classes, batch.labels, strict=True):
            for at, index in label or ():
                row[at] = index
        return class_labels(classes[batch.mask])

    def answers(self, model: Any, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        """Nobody reads a special token's tag, so it is None."""
        classes = super().answers(model, batch, predicted)
        if self.media or batch.mask is None:
            return classes
        special, ids = {*self.tokenizer.all_special_ids}, batch.load()["input_ids"].tolist()
        special.discard(self.tokenizer.unk_token_id)
        return [
            [None if word in special else tag for word, tag in zip(*row, strict=True)]
            for row in zip(ids, classes, strict=True)
        ]

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        """Most tokens are in no entity, so agreement on tokens hides most of a change."""
        from seqeval.metrics.sequence_labeling import get_entities

        names = self.config.id2label
        if "O" not in names.values():
            return {}
        tags = {i: n if _HAS_POSITION.match(n) else f"I-{n}" for i, n in names.items()}

        def entities(classes: Sequence[int | None]) -> set[Any]:
            return {*get_entities([tags.get(each, "O") for each in classes])}

        pairs = [(entities(a), entities(b)) for a, b in zip(answers, originals, strict=True)]
        return {"entity_agreement": micro_f1(pairs)} if any(map(any, pairs)) else {}

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        from seqeval.metrics.sequence_labeling import get_entities

        names = self.config.id2label
        tagged = labelled(answers, labels)
        if not (
            words := [(answer[at] or 0, index) for answer, label in tagged for at, index in label]
        ):
            return {}
        rows = [
            ([names[answer[at] or 0] for at, _ in label], [names[index] for _, index in label])
            for answer, label in tagged
        ]
        right = [(sum(map(str.__eq__, found, true)), len(true)) for found, true in rows]
        found = {"accuracy": ratio(right), "kappa": kappa(words)}
        if any(name.startswith(("B-", "I-")) for name in names.values()):
            found["f1"] = micro_f1([({*get_entities(a)}, {*get_entities(b)}) for a, b in rows])
        return found
