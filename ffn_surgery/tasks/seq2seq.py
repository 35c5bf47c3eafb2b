"""Encoder-decoder models that write text, from text, an image or audio."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ffn_surgery.data.batch import DECODER_IDS, Batch, Example, joined_inputs
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.errors import SurgeryError
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.forward import greedy
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.statistics import Statistic, Statistics, table
from ffn_surgery.tasks.task import TokenTask, labelled

_LONGEST_WRITTEN = 256


class Seq2Seq(RowTask, TokenTask):
    """The decoder is fed each row's target. A row without one gets the original's own output."""

    name = "text generation from an input"
    target_names: ClassVar[Sequence[str]] = ("target", "summary", "highlights", "output", "caption")
    reads_target = True
    gains_by_variety = answers_in_parts = True
    # Decoding is bound by reading the weights, so it wants many more rows than a forward pass has.
    writes_at_once = 8

    @cached_property
    def tokenizer(self) -> Any:
        """One for many languages, such as NLLB's, must be told which to write."""
        tokenizer = self.subject.preprocessors.tokenizer
        if not hasattr(tokenizer, "tgt_lang"):
            return tokenizer
        # The tokenizer that is saved stays as it was.
        tokenizer = copy.deepcopy(tokenizer)
        language = self.options.language or tokenizer.tgt_lang
        codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
        if language not in codes and f"__{language}__" not in codes:
            raise SurgeryError(
                f"This model writes many languages, and `{language or ''}` is not one of them.",
                "Give --language its code for the target's, such as `deu_Latn`, `de_DE` or `de`.",
            )
        tokenizer.tgt_lang = language
        return tokenizer

    @cached_property
    def target_length(self) -> int:
        decoder = self.config.get_text_config(decoder=True)
        return self.max_length(decoder, self.tokenizer.model_max_length)

    def encode(self, row: Row, layout: Layout) -> list[Example]:
        (example,) = super().encode(row, layout)
        reference = str(example.reference if example.reference is not None else "").strip()
        # The transcript of a whole clip is not that of the part which was kept.
        if not reference or (example.truncated and "audio" in self.media):
            expected = 0 if self.media else example.tokens
            tokens = example.tokens + expected
            return [replace(example, reference=None, unanswered=True, tokens=tokens)]
        count = len(self.tokenizer(text_target=reference, verbose=False).input_ids)
        tokens = example.tokens + min(count, self.target_length)
        truncated = example.truncated or count > self.target_length
        return [replace(example, reference=reference, tokens=tokens, truncated=truncated)]

    def answered(self, model: Any, examples: Sequence[Example]) -> list[Example]:
        texts = self.write(model, joined_inputs(examples))
        return [replace(each, reference=text) for each, text in zip(examples, texts, strict=True)]

    def for_fitting(self, examples: list[Example]) -> list[Example]:
        """A clip or a picture gives the decoder few words, and only early positions.

        So each target runs on, as itself with some tokens swapped for others. No loss is taken
        there, but the decoder's MLPs are fitted to what they do.
        """
        if not self.media:
            return examples
        generator = torch.Generator().manual_seed(self.options.seed)

        def run_on(index: int, example: Example) -> Example:
            is_full = not index % RECIPE.full_run_on_every
            length = self.target_length if is_full else min(RECIPE.run_on_to, self.target_length)
            fed = example.inputs[DECODER_IDS][0]
            words = fed[~torch.isin(fed, torch.tensor(self.tokenizer.all_special_ids))]
            if (extra := length - len(fed)) <= 0 or not len(words):
                return example
            # Low ids tend to be the commoner words.
            swaps, keep = torch.rand(2, extra, generator=generator)
            others = (swaps.square() * self.tokenizer.vocab_size).long()
            tail = words.repeat(extra)[:extra].where(keep > RECIPE.garbled_share, others)
            mask, targets = (pad(each, (0, extra)) for each in (example.mask, example.targets))
            inputs = example.inputs | {DECODER_IDS: torch.cat([fed, tail])[None]}
            return replace(example, inputs=inputs, mask=mask, targets=targets)

        return [run_on(index, example) for index, example in enumerate(examples)]

    def complete(self, example: Example, model: Any) -> Example:
        fed, targets = self.decoder_tokens(example, model)
        mask = torch.ones_like(targets, dtype=torch.bool)
        source = example.inputs["input_ids"].shape[-1] if not self.media else None
        tokens = example.tokens if source is None else source + len(fed)
        inputs = example.inputs | {DECODER_IDS: fed[None]}
        return replace(example, inputs=inputs, tokens=tokens, mask=mask, targets=targets)

    def decoder_tokens(self, example: Example, model: Any) -> tuple[Tensor, Tensor]:
        """What the decoder is fed, and what it should predict."""
        ids = self.tokenizer(
            text_target=example.reference, truncation=True, max_length=self.target_length
        ).input_ids
        targets = torch.tensor(ids or [self.tokenizer.eos_token_id or 0])
        settings = model.generation_config
        starts = settings.decoder_start_token_id, settings.bos_token_id, self.tokenizer.pad_token_id
        start = next((token for token in starts if token is not None), 0)
        fed = torch.cat([torch.tensor([start]), targets[:-1]])
        if hasattr(self.tokenizer, "tgt_lang"):
            # These start from their last token: the end of text, or the language.
            fed = targets.roll(1)
        return fed, targets

    def write(self, model: Any, inputs: dict[str, Any], **settings: Any) -> list[str]:
        """Greedy decoding."""
        source = {k: v for k, v in inputs.items() if torch.is_tensor(v) and k != DECODER_IDS}
        longest = min(_LONGEST_WRITTEN, self.target_length - 5)
        if not self.media:
            longest = min(longest, 2 * source["input_ids"].shape[1] + 16)
        if hasattr(model.generation_config, "text_decoder_lang_to_code_id"):
            # SeamlessM4T's own `generate` puts in the language.
            settings |= {"tgt_lang": self.tokenizer.tgt_lang}
        elif hasattr(self.tokenizer, "tgt_lang"):
            first, *rest = self.tokenizer(text_target="").input_ids
            # The language's token leads the target, except in the first mBART, where it ends it.
            leads = first != self.tokenizer.eos_token_id
            settings |= (
                {"forced_bos_token_id": first} if leads else {"decoder_start_token_id": rest[-1]}
            )
        ids = greedy(model, source, longest, **settings)
        return [text.strip() for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        return [self.write(model, example.inputs)[0] for example in examples]

    def label(self, example: Example) -> Any:
        return example.reference

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        losses = super().answers(model, batch, predicted)
        if not any(batch.labels):
            return losses
        texts = self.write(model, batch.load())
        return [(*loss, text) for loss, text in zip(losses, texts, strict=True)]

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        pairs = [(answer[2], label) for answer, label in labelled(answers, labels)]
        return super().score(answers, labels) | (self.text_score(pairs) if pairs else {})

    def text_score(self, pairs: Sequence[tuple[str, str]]) -> Statistics:
        from sacrebleu.metrics import BLEU

        def corpus_bleu(rows: Any) -> float:
            sums = [int(value) for value in rows.sum(0)]
            right, total, written, wanted = sums[:4], sums[4:8], sums[8], sums[9]
            return BLEU.compute_bleu(right, total, written, wanted, smooth_method="exp").score

        # Each sentence's counts add up to the corpus's.
        bleu = BLEU(effective_order=True)
        scores = [bleu.sentence_score(written, [reference]) for written, reference in pairs]
        rows = [(*each.counts, *each.totals, each.sys_len, each.ref_len) for each in scores]
        return {"bleu": Statistic(table(rows), corpus_bleu)}
