"""Masked language models: the loss is the KL at hidden tokens."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ffn_surgery.data.batch import Batch, Example
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.left_out import EMPTY
from ffn_surgery.data.media import Unusable
from ffn_surgery.errors import SurgeryError
from ffn_surgery.recipe import RECIPE
from ffn_surgery.tasks.inputs import PAIR_NAMES
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.task import TokenTask


class MaskedLM(RowTask, TokenTask):
    name = "masked language modelling"
    pair_names = PAIR_NAMES
    target_names = ()
    repeats_input = True

    def encode(self, row: Row, layout: Layout) -> list[Example]:
        """The same text always has the same tokens hidden, so figures can be compared."""
        if (mask_token := self.tokenizer.mask_token_id) is None:
            raise SurgeryError(
                "The tokenizer has no mask token.", "Save the model's own tokenizer with it."
            )
        (example,) = super().encode(row, layout)
        ids = example.inputs["input_ids"][0]
        plain = (~torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids))).nonzero()[:, 0]
        if not len(plain):
            raise Unusable(EMPTY)
        generator = torch.Generator().manual_seed(zlib.crc32(ids.numpy().tobytes()))
        order = torch.randperm(len(plain), generator=generator)
        mask = torch.zeros_like(ids, dtype=torch.bool)
        mask[plain[order[: max(1, round(RECIPE.masked_share * len(plain)))]]] = True
        inputs = example.inputs | {"input_ids": ids.masked_fill(mask, mask_token)[None]}
        return [replace(example, inputs=inputs, mask=mask, targets=ids)]

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        def guesses(batch: Batch) -> str:
            chances, words = self.predict(model, batch).exp().max(-1)
            true, guessed = (
                self.tokenizer.batch_decode(ids[:, None]) for ids in (batch.wanted_tokens, words)
            )
            rows = zip(true, guessed, chances, strict=True)
            return "; ".join(
                f"{hidden.strip()} → {guess.strip()} ({p:.0%})" for hidden, guess, p in rows
            )

        return [guesses(self.alone(example)) for example in examples]
