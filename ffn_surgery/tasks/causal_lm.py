"""Causal language models: batches are token windows, and the loss is the next token's KL."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.data.documents import benchmark, documents
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.sample import CHARACTERS_PER_TOKEN
from ffn_surgery.data.sources import no_text, public_name
from ffn_surgery.data.tokens import TokenReader, distinct_contexts
from ffn_surgery.data.windows import benchmark_windows, shuffled, windows
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.forward import continuation
from ffn_surgery.progress import log
from ffn_surgery.tasks.batch import NO_TARGET, Batch, Corpus, Demand
from ffn_surgery.tasks.examples import Example
from ffn_surgery.tasks.losses import NEXT_TOKEN_KL
from ffn_surgery.tasks.samples import openings
from ffn_surgery.tasks.sampling import sample_tokens
from ffn_surgery.tasks.task import Prepare, TokenTask
from ffn_surgery.team import Team

# Writing text is slow, and a model's own text has no published figure to match.
_SAMPLED_TEST_TOKENS = 32_768
# Short windows buy variety, which a long run has anyway.
_SHORT_WINDOWS_UP_TO = 10_000_000
_SAMPLE_TOKENS = 16


def window_batch(ids: Tensor, mask: Tensor, seed: int = 0) -> Batch:
    """Windows are padded at the end, so a position has a target if the next one is real."""
    targets = ids.roll(-1, 1).masked_fill(~functional.pad(mask[:, 1:], (0, 1)), NO_TARGET)
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
    return Batch(inputs, len(ids), int(mask.sum()), not mask.all(), mask, targets, seed=seed)


class CausalLM(TokenTask):
    name = "causal language modelling"
    loss = NEXT_TOKEN_KL
    even = True
    round_tokens = 1 << 20

    def read(self, demand: Demand) -> Prepare:
        length = self.max_length(self.config.get_text_config())
        samples = [] if demand.samples is None else openings(demand.samples, self._prompt)
        corpus = self._from_data(demand, length) if self.options.data else None

        def prepare(model: Any, team: Team) -> Corpus:
            self._check(model, length)
            return replace(corpus or self._sampled(model, demand, length, team), samples=samples)

        return prepare

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        return [
            continuation(model, each.inputs, self.tokenizer, _SAMPLE_TOKENS) for each in examples
        ]

    def _prompt(self, text: str) -> Tensor:
        return self.checked_ids(torch.tensor(self._opening() + self._ids([text])[0]))

    @torch.no_grad()
    def _check(self, model: Any, length: int) -> None:
        ids = torch.arange(length, device=model.device)[None] % 64 + 4
        with explained(f"The model fails on a window of {length} tokens", "Lower --max-length."):
            model.base_model(input_ids=ids, use_cache=False)
        ids = ids[:, :8].repeat(2, 1)
        ids[1, -1] += 1
        one, other = model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1)
        if self.loss.between(one, other).sum() > 1e-3:
            raise SurgeryError(
                f"This {type(model).__name__} looks at later tokens, so it is not causal.",
                "Save it from the class that it was trained as, such as its masked LM.",
            )

    def _test_set(self, demand: Demand, length: int) -> Corpus:
        options, left_out = self.options, LeftOut()
        read = benchmark(options, self.tokenizer, options.tokens * CHARACTERS_PER_TOKEN, left_out)
        if not read.text.strip():
            raise no_text(options.data or "")
        stream = self.checked_ids(torch.tensor(self._ids([read.text])[0]))
        if len(stream) > options.tokens:
            log(f"Measuring on {options.tokens:,} tokens of a longer text; --tokens sets that.")
        left_out.show_rows()
        shape = length, options.batch_tokens, self._opening()
        return Corpus(
            _batches(benchmark_windows(stream, options.tokens, *shape)),
            [],
            public_name(options.data or ""),
            left_out.rows,
            skipped_files=left_out.files,
            fingerprint=read.fingerprint,
            fitted_share=demand.history.fitted_share(read.passages),
        )

    def _from_data(self, demand: Demand, length: int) -> Corpus:
        if demand.is_test:
            return self._test_set(demand, length)
        options, source, left_out = self.options, public_name(self.options.data or ""), LeftOut()

        def encode(texts: list[str]) -> list[list[int]]:
            return [ids + self._separator() for ids in self._ids(texts)]

        deal = demand.deal(options.tokens)
        reader = TokenReader(documents(options, self.tokenizer, left_out), options, encode, deal)
        left_out.rows.update(reader.skipped)
        left_out.show_rows()
        demand.note_held_out(fingerprint := str(reader.deck.first_read), len(reader.held_out))
        if (distinct := distinct_contexts(reader.train)) < demand.least_tokens:
            raise SurgeryError(
                demand.shortfall(distinct),
                "Give more text, or leave out --data and the model will write its own.",
            )

        def later(round_: int, start: int, tokens: int) -> Corpus:
            stream, taken, rows = reader.more(start, tokens)
            train = self._train(stream, tokens, length, demand, round_)
            return Corpus(train, [], source, taken=taken, rows=rows)

        return Corpus(
            self._train(reader.train, deal.tokens, length, demand, varied=demand.varied),
            self._held_out(reader.held_out, length),
            source,
            left_out.rows,
            deck=reader.deck,
            taken=reader.taken,
            later=later,
            skipped_files=left_out.files,
            fingerprint=fingerprint,
            rows=reader.rows,
            fitted_share=float(reader.holds_out_fitted),
        )

    def _sampled(self, model: Any, demand: Demand, length: int, team: Team) -> Corpus:
        options, tokens = self.options, demand.deal(self.options.tokens).tokens
        if demand.is_test and "tokens" not in options.model_fields_set:
            tokens = _SAMPLED_TEST_TOKENS
        source, salt = "text sampled from the original", f"{demand.purpose} {options.seed}"
        write = partial(
            sample_tokens,
            model,
            start=[*self._opening(), *self._separator(), 0][0],
            vocabulary=min(len(self.tokenizer), self.config.get_text_config().vocab_size),
            max_length=length,
            batch_tokens=options.batch_tokens,
            team=team,
        )

        def later(round_: int, start: int, tokens: int) -> Corpus:
            stream = write(tokens=tokens, salt=f"{salt} round {round_}")
            return Corpus(self._train(stream, tokens, length, demand, round_), [], source)

        stream = demand.journal.recall(
            "sampling text",
            lambda: {"ids": write(tokens=tokens + demand.held_out_tokens, salt=salt)},
        )["ids"]
        train = self._train(stream[:tokens], tokens, length, demand)
        return Corpus(train, self._held_out(stream[tokens:], length), source, later=later)

    def _train(
        self,
        stream: Tensor,
        tokens: int,
        length: int,
        demand: Demand,
        round_: int = 0,
        varied: bool = False,
    ) -> list[Batch]:
        options = self.options
        short = not demand.round_tokens or options.tokens <= _SHORT_WINDOWS_UP_TO
        shape = length, options.batch_tokens, self._opening()
        cut = windows(self.checked_ids(stream), tokens, *shape, varied, short)
        return _batches(shuffled(cut, f"{options.seed} {round_}") if demand.round_tokens else cut)

    def _held_out(self, stream: Tensor, length: int) -> list[Batch]:
        shape = length, self.options.batch_tokens, self._opening()
        return _batches(windows(self.checked_ids(stream), len(stream), *shape))

    def _opening(self) -> list[int]:
        """The special tokens, if any, that the tokenizer puts before every text."""
        plain = self._ids(["a"])[0]
        return list(takewhile(lambda token: token not in plain, self.tokenizer("a").input_ids))[:2]

    def _separator(self) -> list[int]:
        candidates = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        return [token for token in candidates if token is not None][:1]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids


def _batches(cut: Iterable[tuple[Tensor, Tensor]]) -> list[Batch]:
    return [window_batch(ids, mask, index) for index, (ids, mask) in enumerate(cut)]
