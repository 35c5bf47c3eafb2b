"""Decoder-only models that write text about an image or a clip."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ffn_surgery.data.batch import NO_TARGET, Example
from ffn_surgery.data.columns import Columns, text_of
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.errors import explained
from ffn_surgery.tasks.inputs import decoded_media, example_of
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.task import TokenTask


class Captioning(RowTask, TokenTask):
    """--prefix is the prompt and the row's text is the reply. Without one, the original replies."""

    name = "text generation about an image or a clip"
    target_names = ()
    sample_tokens = 48
    answers_in_parts = True

    def text_columns(self, columns: Columns, taken: list[str | None]) -> tuple[str, ...]:
        given = self.options.text_column or self.options.target_column
        return (found,) if (found := columns.optional_text(given, taken[1:])) else ()

    def encode(self, row: Row, layout: Layout) -> list[Example]:
        media, cut = decoded_media(self.subject, row, layout)
        reply = "".join(text_of(row, column, self.tokenizer) for column in layout.texts).strip()
        ids = self.tokenizer(reply, add_special_tokens=False, verbose=False).input_ids
        if too_long := len(ids) > self.length // 2:
            reply = self.tokenizer.decode(ids[: self.length // 2])
        example = replace(self._example(media, reply), truncated=cut or too_long)
        return [example if reply else replace(example, unanswered=(row, layout))]

    def for_samples(self, layout: Layout) -> Layout:
        return replace(layout, texts=(), target=None)

    def answered(self, model: Any, examples: Sequence[Example]) -> list[Example]:
        replies = self.describe(model, [example.loaded() for example in examples])
        media = (decoded_media(self.subject, *example.unanswered)[0] for example in examples)
        return [*map(self._example, media, replies)]

    def _example(self, media: dict[str, Any], reply: str) -> Example:
        processor = self.subject.preprocessors.processor
        marks = [getattr(processor, f"{kind}_token", None) for kind in self.media]
        if getattr(processor, "chat_template", None):
            parts = [{"type": kind} for kind in self.media]
            turns = [{"role": "user", "content": [*parts, {"type": "text", "text": self.prefix()}]}]
            prompt = processor.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        else:
            # BLIP-2's processor puts in its own placeholders.
            own_marks = hasattr(processor, "num_query_tokens")
            prompt = "".join(str(mark) for mark in marks if mark and not own_marks) + self.prefix()
        cure = "Check that it was saved with the model."
        with explained("The processor cannot encode a row", cure):
            inputs = processor(text=(prompt + reply) or " ", **media, return_tensors="pt")
        ids = inputs["input_ids"][0]
        placeholders = [self.tokenizer.convert_tokens_to_ids(str(mark)) for mark in marks if mark]
        is_placeholder = torch.isin(ids, torch.tensor(placeholders, dtype=ids.dtype))
        targets = ids.roll(-1).masked_fill(is_placeholder.roll(-1), NO_TARGET)
        targets[-1] = NO_TARGET
        # Before the first placeholder, the model has not seen the image.
        seen = (is_placeholder.cumsum(0) > 0) | ~is_placeholder.any()
        mask = seen & (targets != NO_TARGET)
        mask[-1] = True
        return example_of(self.subject.probe, inputs, mask=mask, targets=targets)
