"""A source of running text. Its rows are passages, which are packed end to end into windows."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.data.batch import Batch, count_tokens
from ffn_surgery.data.dataset import (
    LARGEST_HELD_OUT_SHARE,
    Dataset,
    Encoded,
    Round,
    Screen,
    StreamConfig,
    digests_of,
    examples_of,
)
from ffn_surgery.data.documents import benchmark, documents, passages, pieces
from ffn_surgery.data.encoder import Encoder
from ffn_surgery.data.files import Row
from ffn_surgery.data.generated import sample_tokens
from ffn_surgery.data.history import History, UsedRows, cell_digest, telling_lines
from ffn_surgery.data.left_out import HELD_OUT_EARLIER, LeftOut
from ffn_surgery.data.sampler import CHARACTERS_PER_TOKEN, Candidate, Drawn
from ffn_surgery.data.sources import no_text
from ffn_surgery.data.stored import loaded
from ffn_surgery.data.windows import benchmark_windows, shuffled, window_batches, windows
from ffn_surgery.errors import SurgeryError
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.progress import log


class TextDataset(Dataset):
    def __init__(self, task: Encoder, config: StreamConfig, folder: Path) -> None:
        super().__init__(task, config, folder)
        self._shape = task.length, self.options.batch_tokens, task.opening

    @property
    def _other(self) -> History:
        return self.history.of_other_data(self.fingerprint or "")

    def read(self) -> None:
        config, first, wanted = self.config, self.config.tokens_in(0), self.config.held_out_tokens
        surplus = min(RECIPE.text_surplus * first, RECIPE.largest_text_surplus)
        extra = surplus * (first == config.tokens) + config.reserved_tokens
        self._sample(self._candidates(), config.tokens + extra)
        once = takewhile(lambda row: not row.drawn.epoch, self._from(0))
        if not (rows := self._take(once, first + extra, self.left_out)):
            raise no_text(self.options.data or "")
        read = count_tokens(examples_of(rows))
        self._is_in_hand = read < first + extra and config.passes > 1
        if read < first + extra:
            wanted = min(wanted, int(read * LARGEST_HELD_OUT_SHARE))
        # Of all the data, judged by the passages so far. One on the hub may go on and on.
        self._size = read * self._first.end / len(rows) if self._first.is_last else math.inf

        held, spare, further = self._hold_out(wanted)
        self._held = {row.drawn.identity: _text(row) for row in (*held, *spare, *further)}
        measured, earlier = self.history.held_out_tokens(self.fingerprint or "", wanted)
        reserved, last = _ids([*held, *spare]), [*held, *spare][-1:]
        self._measured = torch.cat([reserved[:measured], _ids(further)])[:wanted]
        # The end of the last passage is trained on, or one passage of data would leave nothing.
        rest = reserved[max(measured, earlier) :]
        if not (len(rest) and self._other.trainable_part(_text(*last)) == _text(*last)):
            rest, last = rest[:0], []

        parts = [(row, self._trainable(row, self.left_out)) for row in rows]
        train = [row for row, part in parts if part is row]
        train += [part for row, part in parts if part and part is not row]
        self._train = torch.cat([_ids(train), rest])
        fitted, kept = examples_of([*train, *last]), examples_of([*held, *spare, *further])
        self.used = UsedRows(digests_of(fitted), digests_of(kept))
        self.left_out.show_rows()
        self._note_amounts(len(self._train), len(self._measured))
        if (share := self._from_the_data(0) / first) < 1:
            log(f"The original will write {1 - share:.0%} of the tokens, as the data is so short.")
        if (distinct := _distinct_contexts(self._train)) < config.least_tokens:
            cure = "Give more text, or leave out --data and the model will write its own."
            raise SurgeryError(self._too_small(distinct), cure)

    def first_round(self, model: Any, writers: World) -> Round:
        self.task.check(model, ())
        ids = self._filled(self._train, 0, model, writers)
        train = self._batches(ids, 0, self.config.calibrates)
        return Round(train, self.left_out, self._end, self.used, self._held_out_batches())

    def later_round(self, number: int, start: int, model: Any, writers: World) -> Round:
        left_out, rows = LeftOut(), []
        if not self._is_in_hand:
            screen = partial(self._trainable, left_out=left_out)
            rows = self._take(self._from(start), self._from_the_data(number), left_out, screen)
        ids = self._filled(self._train if self._is_in_hand else _ids(rows), number, model, writers)
        used = UsedRows(digests_of(examples_of(rows)))
        return Round(self._batches(ids, number), left_out, self._end, used)

    def _from_the_data(self, number: int) -> int:
        """How many of a round's tokens. What the original writes has no labels to train on."""
        config, tokens = self.config, self.config.tokens_in(number)
        if config.labelled or config.passes == 1:
            return tokens
        return math.ceil(tokens * min(1.0, RECIPE.most_text_passes * self._size / config.tokens))

    def _filled(self, ids: Tensor, number: int, model: Any, writers: World) -> Tensor:
        """Up to the round's size: each further pass is cut into other windows, and the original
        writes what would take too many passes.
        """
        if self.config.passes == 1:
            return ids
        wanted, tokens = self._from_the_data(number), self.config.tokens_in(number)
        rng = Random(self.salt(number))
        if len(ids) < wanted or (number and self._is_in_hand):
            starts = [rng.randrange(len(ids)) for _ in range(math.ceil(wanted / len(ids)))]
            ids = torch.cat([ids.roll(start) for start in starts])[:wanted]
        if wanted == tokens:
            return ids
        written = self._written(model, tokens - wanted, writers, "round", number)
        return torch.cat([ids[:wanted], written])

    def _written(self, model: Any, tokens: int, world: World, *salt: object) -> Tensor:
        return sample_tokens(model, self.task, tokens, self.salt(*salt), world)

    def _candidates(self) -> Iterator[Candidate]:
        how = self.task.tokenizer, self.left_out, self.config.hub_buffer_rows
        for document in documents(self.options, *how):
            for text in passages(document):
                identity = hashlib.sha256(content := text.encode()).digest()
                yield Candidate(Drawn(identity, {"text": text}), content, len(text), content)

    def _digests(self, row: Row) -> tuple[int, ...]:
        return tuple(map(cell_digest, telling_lines(row["text"])))

    def _part(self, row: Encoded, keep: Callable[[str], str]) -> Encoded | None:
        if (text := keep(_text(row))) == _text(row):
            return row
        return self._encode(row.drawn._replace(row={"text": text})) if text else None

    def _unfitted(self, history: History) -> Screen:
        return lambda row: self._part(row, history.unfitted_part)

    def _trainable(self, row: Encoded, left_out: LeftOut) -> Encoded | None:
        if (held := self._held.get(row.drawn.identity)) is not None:
            return None if held == _text(row) else self._part(row, self._other.fitted_part)
        # Lines that recur in the same data are not cut out of the passages that share them.
        is_new = self.history.trainable_part(_text(row))
        part = self._part(row, self._other.trainable_part) if is_new else None
        left_out.rows[HELD_OUT_EARLIER] += part is not row and not row.drawn.epoch
        return part

    def _batches(self, ids: Tensor, number: int, varied: bool = False) -> list[Batch]:
        config, streams = self.config, bool(self.config.round_tokens)
        cut = windows(ids, config.tokens_in(number), *self._shape, varied, config.short_windows)
        return window_batches(shuffled(cut, f"{self.options.seed} {number}") if streams else cut)

    def _held_out_batches(self) -> list[Batch]:
        return window_batches(windows(self._measured, len(self._measured), *self._shape))


class GeneratedText(TextDataset):
    def read(self) -> None:
        self.name = "text sampled from the original"

    def first_round(self, model: Any, writers: World) -> Round:
        self.task.check(model, ())
        config, tokens = self.config, self.config.tokens_in(0)
        ids = config.cache.load_or_compute(
            "sampling text",
            lambda: {"ids": self._written(model, tokens + config.held_out_tokens, writers)},
        )["ids"]
        self._measured = ids[tokens:]
        return Round(
            self._batches(ids[:tokens], 0), self.left_out, held_out=self._held_out_batches()
        )

    def later_round(self, number: int, start: int, model: Any, writers: World) -> Round:
        ids = self._written(model, self.config.tokens_in(number), writers, "round", number)
        return Round(self._batches(ids, number), LeftOut())


class BenchmarkText(TextDataset):
    """The start of the source, joined and cut as published perplexities have it."""

    def read(self) -> None:
        tokens, task = self.config.tokens, self.task
        read = benchmark(self.options, task.tokenizer, tokens * CHARACTERS_PER_TOKEN, self.left_out)
        if not read.text.strip():
            raise no_text(self.options.data or "")
        self.fingerprint = read.fingerprint
        self.fitted_share = self.history.fitted_share(read.passages)
        # A piece is encoded after some of what precedes it, as it would be in the whole.
        encoded = (task.token_ids([lead, lead + text]) for lead, text in pieces(read.text))
        self._train = torch.cat([torch.tensor(ids[len(lead) :]).long() for lead, ids in encoded])
        if len(self._train) > tokens:
            log(f"Measuring on {tokens:,} tokens of a longer text; --tokens sets that.")
        self.left_out.show_rows()

    def first_round(self, model: Any, writers: World) -> Round:
        self.task.check(model, ())
        cut = benchmark_windows(self._train, self.config.tokens, *self._shape)
        return Round(window_batches(cut), self.left_out)


def _text(row: Encoded) -> str:
    return str(row.drawn.row["text"])


def _ids(rows: Iterable[Encoded]) -> Tensor:
    parts = [loaded(example.inputs["input_ids"])[0] for example in examples_of(rows)]
    return torch.cat([torch.zeros(0).long(), *parts])


def _distinct_contexts(ids: Tensor) -> int:
    """How many different runs of three tokens there are: the size, with repetition removed."""
    base = 1 << 21
    return len(((ids[:-2] * base + ids[1:-1]) * base + ids[2:]).unique())
