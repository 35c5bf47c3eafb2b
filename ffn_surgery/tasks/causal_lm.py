"""Causal language models: batches are token windows, and the loss is the next token's KL."""

from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ffn_surgery.config import DataOptions
from ffn_surgery.data.sources import public_name
from ffn_surgery.data.tokens import distinct_contexts, read_tokens
from ffn_surgery.data.windows import windows
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.tasks.sampling import draw, sample_tokens
from ffn_surgery.tasks.task import Batch, Corpus, Demand
from ffn_surgery.team import Team

_DEFAULT_MAX_LENGTH = 2048
_LENGTH_KEYS = "max_position_embeddings", "max_seq_len", "max_target_positions"
_POSITION_EDGES = 0, 16, 64, 256, 1024, 4096
_POSITION_NAMES = [
    *(f"kl at {low}-{high - 1}" for low, high in pairwise(_POSITION_EDGES)),
    f"kl at {_POSITION_EDGES[-1]}+",
]


@dataclass(frozen=True)
class CausalLM:
    config: Any
    tokenizer: Any

    @torch.no_grad()
    def check(self, model: Any, options: DataOptions) -> None:
        length = self._max_length(options)
        ids = torch.arange(length, device=model.device)[None] % 64 + 4
        with explained(f"The model fails on a window of {length} tokens", "Lower --max-length."):
            model.base_model(input_ids=ids, use_cache=False)
        ids = ids[:, :8].repeat(2, 1)
        ids[1, -1] += 1
        one, other = model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1)
        if self.distillation_loss(one, other) > 1e-3:
            raise SurgeryError(
                f"This {type(model).__name__} looks at later tokens, so it is not causal.",
                "This release converts causal language models only.",
            )

    def read(self, options: DataOptions, demand: Demand) -> Corpus:
        self._max_length(options)  # A bad length is refused before the data is read.
        train, held_out = read_tokens(options, self._encode, demand.purpose, demand.held_out_tokens)
        if (distinct := distinct_contexts(train)) < demand.least_tokens:
            raise SurgeryError(
                f"The data is too small for a sound result: it has {distinct:,} tokens once "
                f"repeats are left out, and at least {demand.least_tokens:,} are needed.",
                "Give more text, or leave out --data and the model will write its own.",
            )
        if torch.cat([train, held_out]).max() >= self.config.vocab_size:
            raise SurgeryError(
                f"The tokenizer gives ids beyond the model's {self.config.vocab_size} embeddings.",
                "Save the model together with the tokenizer that it was trained with.",
            )
        return self._corpus(train, held_out, options, public_name(options.data or ""))

    def sample(self, model: Any, options: DataOptions, demand: Demand, team: Team) -> Corpus:
        stream = sample_tokens(
            model,
            start=[*self._opening(), *self._separator(), 0][0],
            vocabulary=min(len(self.tokenizer), self.config.vocab_size),
            tokens=options.tokens + demand.held_out_tokens,
            max_length=self._max_length(options),
            batch_tokens=options.batch_tokens,
            salt=f"{demand.purpose} {options.seed}",
            team=team,
        )
        train, held_out = stream[: options.tokens], stream[options.tokens :]
        return self._corpus(train, held_out, options, "text sampled from the original")

    def _corpus(self, train: Tensor, held_out: Tensor, options: DataOptions, source: str) -> Corpus:
        max_length, opening = self._max_length(options), self._opening()

        def batches(stream: Tensor, tokens: int) -> list[Batch]:
            cut = windows(stream, tokens, max_length, options.batch_tokens, opening)
            return [
                Batch({"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}, mask)
                for ids, mask in cut
            ]

        return Corpus(batches(train, options.tokens), batches(held_out, len(held_out)), source)

    def _max_length(self, options: DataOptions) -> int:
        limits = (getattr(self.config, key, None) for key in _LENGTH_KEYS)
        limit = next((limit for limit in limits if limit and limit > 0), None)
        if options.max_length and limit and options.max_length > limit:
            raise SurgeryError(
                f"--max-length is {options.max_length}, but the model has {limit} positions.",
                f"Give {limit} or less, or leave it out.",
            )
        return options.max_length or min(limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH)

    def _opening(self) -> list[int]:
        """The special tokens, if any, that the tokenizer puts before every text."""
        plain = self.tokenizer("a", add_special_tokens=False).input_ids
        return list(takewhile(lambda token: token not in plain, self.tokenizer("a").input_ids))[:2]

    def _separator(self) -> list[int]:
        candidates = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        return [token for token in candidates if token is not None][:1]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        return [ids + self._separator() for ids in encoded]

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.unmasked(model(**batch.inputs).logits).float().log_softmax(-1)

    def distillation_loss(self, predicted: Tensor, original: Tensor) -> Tensor:
        return functional.kl_div(predicted, original, reduction="sum", log_target=True)

    def sampled_loss(self, predicted: Tensor, generator: torch.Generator) -> Tensor:
        return functional.nll_loss(predicted, draw(predicted.detach(), generator), reduction="sum")

    def tally(self, batch: Batch, predicted: Tensor, original: Tensor) -> Tensor:
        kl = functional.kl_div(predicted, original, reduction="none", log_target=True).sum(-1)
        agreed = predicted.argmax(-1) == original.argmax(-1)

        # Windows are padded at the end, so a position has a label if the next one is real.
        has_label = functional.pad(batch.mask[:, 1:], (0, 1))
        labels = batch.inputs["input_ids"].roll(-1, 1).masked_fill(~has_label, -100)[batch.mask]
        losses = (functional.nll_loss(p, labels, reduction="sum") for p in (predicted, original))

        positions = batch.mask.nonzero()[:, 1].contiguous()
        buckets = torch.bucketize(positions, positions.new_tensor(_POSITION_EDGES[1:]), right=True)
        in_bucket = functional.one_hot(buckets, len(_POSITION_NAMES)).to(kl)
        totals = torch.stack([agreed.sum(), has_label.sum(), *losses])
        return torch.cat([totals, kl @ in_bucket, in_bucket.sum(0)])

    def summarise(self, tally: Tensor) -> dict[str, float]:
        agreed, labelled, loss, original_loss = tally[:4]
        kl, tokens = tally[4:].chunk(2)
        metrics = {
            "kl": kl.sum() / tokens.sum(),
            "agreement": agreed / tokens.sum(),
            "perplexity": (loss / labelled).exp(),
            "original_perplexity": (original_loss / labelled).exp(),
        }
        by_position = zip(_POSITION_NAMES, kl, tokens, strict=True)
        metrics |= {name: total / count for name, total, count in by_position if count}
        return {name: float(value) for name, value in metrics.items()}
