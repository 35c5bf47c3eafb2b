"""One source of a stream: which of its rows are held out or trained on, and their encoding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.config import FitOptions
from ffn_surgery.data.batch import Batch, Example, Probe, count_tokens
from ffn_surgery.data.encoder import Encoder, Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.history import Digests, History, UsedRows
from ffn_surgery.data.left_out import REPEAT, LeftOut
from ffn_surgery.data.media import Unusable
from ffn_surgery.data.prefetch import prefetched
from ffn_surgery.data.sampler import Candidate, Drawn, Fingerprint, Sampler
from ffn_surgery.data.sources import is_local, public_name
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.progress import log
from ffn_surgery.runtime.step_cache import StepCache

CANNOT_ENCODE = "Cannot encode a row", "Check that the data is of the model's kind."
LARGEST_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class StreamConfig:
    """What a command wants of its data. Each `purpose` draws a different sample.

    With `round_tokens`, the budget comes in rounds of that size. The data is gone over
    `passes` times at most. `breadth` is the share of the tokens that probe what it lacks.
    It is trained on its labels if `labelled`, and measured on them if `scored`. `short_windows` are
    as in `windows`.

    Rows wait in `folder`, and text that a model wrote in `cache`.
    """

    purpose: str
    tokens: int
    held_out_tokens: int = 0
    least_tokens: int = 1
    round_tokens: int | None = None
    passes: float = 1
    breadth: float = 0
    labelled: bool = False
    scored: bool = False
    has_probes: bool = True
    short_windows: Sequence[tuple[int, float]] | None = None
    hub_buffer_rows: int = RECIPE.hub_buffer_rows
    history: History = field(default_factory=History)
    world: World = ONE_PROCESS
    workers: int = 0
    folder: Path | None = None
    cache: StepCache = field(default_factory=StepCache)

    @classmethod
    def of(cls, options: FitOptions, purpose: str, least: int, **fields: Any) -> "StreamConfig":
        """A budget that the user chose is honoured, even below what data must otherwise give."""
        if options.tokens < least:
            log(f"{options.tokens:,} tokens are too few for a good fit; this is only a trial run.")
        least = min(least, options.tokens // 2)
        return cls(purpose, options.tokens, options.held_out_tokens, least, **fields)

    @property
    def is_test(self) -> bool:
        """A test set is read as it is, with its labels, and nothing is held out of it."""
        return not self.held_out_tokens

    @property
    def calibrates(self) -> bool:
        """A fit on few tokens wants varied ones. Training and measuring want a fair sample."""
        return not (self.is_test or self.round_tokens)

    @property
    def reserved_tokens(self) -> int:
        """What an earlier stage held out stays out of training."""
        return self.held_out_tokens and max(self.held_out_tokens, self.history.most_held_out)

    def tokens_in(self, round_: int) -> int:
        size = self.round_tokens or self.tokens
        return max(1, min(size, self.tokens - round_ * size))


class Encoded(NamedTuple):
    """A row's `fault` counts only if the row is taken."""

    drawn: Drawn
    digests: tuple[int, ...]
    examples: list[Example]
    fault: Exception | None = None
    has_files: bool = False

    @property
    def keys(self) -> set[object]:
        """A file is known by what it holds too, so that a copy of it is a repeat."""
        return {self.drawn.identity, *([self.digests] if self.has_files and self.digests else [])}


class Round(NamedTuple):
    """It used the sampler's rows up to `end`. Only the first has `held_out` batches."""

    batches: list[Batch]
    left_out: LeftOut
    end: int = 0
    rows: UsedRows = UsedRows()
    held_out: list[Batch] = []  # noqa: RUF012


# The part of a row that may be used, if any.
type Screen = Callable[[Encoded], Encoded | None]


def _whole(row: Encoded) -> Encoded:
    return row


def examples_of(rows: Iterable[Encoded]) -> list[Example]:
    return [example for row in rows for example in row.examples]


def digests_of(examples: Iterable[Example]) -> Digests:
    return Digests(digest for example in examples for digest in example.digests)


class Dataset(ABC):
    """Every process makes the same calls. Only the main one reads the source."""

    def __init__(self, task: Encoder, config: StreamConfig, folder: Path) -> None:
        self.task, self.options, self.config, self.folder = task, task.options, config, folder
        self.world, self.history, self.left_out = config.world, config.history, LeftOut()
        self.name = public_name(self.options.data or "")
        self.fingerprint: str | None = None
        # Of what is measured: a test set, or else the held-out rows.
        self.fitted_share = 0.0
        self.held_out: list[Example] = []
        # Those of the first round, once it is read.
        self.used = UsedRows()
        self._sampler: Sampler | None = None
        self._ahead: Iterator[Encoded] | None = None
        self._end = 0
        # Closing it stops the workers.
        self.loaders = ExitStack()

    @cached_property
    def layout(self) -> Layout:
        return Layout(("text",))

    @abstractmethod
    def read(self) -> None:
        """All that needs no model, so that bad data is refused before any weights are loaded."""

    @abstractmethod
    def first_round(self, model: Any, writers: World) -> Round:
        """`writers` share whatever the original `model` must write."""

    @abstractmethod
    def later_round(self, number: int, start: int, model: Any, writers: World) -> Round: ...

    @abstractmethod
    def _digests(self, row: Row) -> tuple[int, ...]: ...

    @abstractmethod
    def _unfitted(self, history: History) -> Screen: ...

    def probes(self, model: Any, tokens: int) -> list[Probe]:
        """After the first round."""
        return self.task.probes(model, (), self.layout, tokens)

    def salt(self, *parts: object) -> str:
        """What a random choice follows from."""
        return " ".join(map(str, (self.config.purpose, self.options.seed, *parts)))

    def progress(self, end: int) -> tuple[float, Fingerprint]:
        """Text that the original writes has no end, and no fingerprint but the original's own."""
        if not (sampler := self._sampler):
            return 0.0, Fingerprint()
        return self.world.on_main(lambda: sampler.progress(end))

    def _sample(self, candidates: Iterable[Candidate], tokens: int) -> Sampler:
        config, salt = self.config, self.salt()
        at_first = config.tokens_in(0) + config.held_out_tokens
        enough = math.inf if is_local(self.options.data or "") else at_first
        sampler = Sampler(candidates, salt, tokens, enough, config.passes, config.folder)
        self._first = self.world.on_main(lambda: sampler.begin(config.reserved_tokens))
        self._sampler, self.fingerprint = sampler, str(self._first.read)
        self.left_out.rows[REPEAT] += self._first.repeats
        return sampler

    def _rows_at(self, places: Iterable[int]) -> Iterator[Drawn]:
        yield from self._sampler.rows(places) if self._sampler else ()

    def _from(self, start: int) -> Iterator[Encoded]:
        """The rows to train on, in order. One round goes on from what the last has prefetched."""
        assert self._sampler
        self._sampler.floor = start
        if self._ahead is None or start != self._end:
            self._ahead = self._encoded(self._rows_at(count(start)), self.config.workers)
        self._end = start
        return self._ahead

    def _encoded(self, rows: Iterable[Drawn], workers: int = 0) -> Iterator[Encoded]:
        encoded = prefetched(self._encode, rows, self.world, workers)
        return self.loaders.enter_context(closing(encoded)) if workers else encoded

    def _encode(self, drawn: Drawn) -> Encoded:
        row = drawn.row
        digests, has_files = self._digests(row), any(isinstance(c, Path) for c in row.values())
        # Running text may yet be cut.
        kept = drawn if self.task.packs_text else drawn._replace(row={})
        try:
            with explained(*CANNOT_ENCODE, Unusable):
                made = [replace(each, digests=digests) for each in self._examples(row)]
                stored = [each.stored(self.folder) for each in made]
                return Encoded(kept, digests, stored, None, has_files)
        except (Unusable, SurgeryError) as fault:
            return Encoded(kept, digests, [], fault, has_files)

    def _examples(self, row: Row) -> list[Example]:
        return self.task.examples(row, self.layout)

    def _take(
        self,
        rows: Iterator[Encoded],
        tokens: float,
        left_out: LeftOut,
        screen: Screen = _whole,
        barred: Iterable[object] = (),
    ) -> list[Encoded]:
        """The fewest rows that give these tokens. None is `barred`, or comes twice in a pass."""
        taken, seen = list[Encoded](), dict[int, set[object]]()
        fruitless = 0
        while tokens > 0 and (whole := next(rows, None)):
            identity, _, place, epoch = whole.drawn
            # A whole pass that gave nothing would be followed by others without end.
            if (fruitless := fruitless + (epoch not in seen)) > 2:
                break
            self._end = max(self._end, place + 1)
            used = seen[epoch] = seen.get(epoch) or {*barred}
            if identity in used or not (row := screen(whole)):
                continue
            is_copy = not (self.config.is_test or used.isdisjoint(row.keys))
            used |= row.keys
            if isinstance(fault := Unusable(REPEAT) if is_copy else row.fault, Unusable):
                left_out.rows[str(fault)] += not epoch
                continue
            if fault:
                raise fault
            left_out.truncated += not epoch and any(example.truncated for example in row.examples)
            tokens, fruitless = tokens - count_tokens(row.examples), 0
            taken.append(row)
        return taken

    def _hold_out(self, wanted: int) -> tuple[list[Encoded], list[Encoded], list[Encoded]]:
        """The rows to measure on, those that an earlier stage held out besides, and any further
        ones to measure on. No stage was fitted on any of them, unless that would leave none.

        Of data that an earlier stage read, counts of tokens say what it held out, even within a
        passage. Of other data, its record says which rows or lines it fitted.
        """
        assert self._sampler and self.fingerprint
        history, is_known = self.history, self.history.knows_rows_of(self.fingerprint)
        measured, earlier = history.held_out_tokens(self.fingerprint, wanted)
        screen = self._unfitted(history.of_other_data(self.fingerprint))
        if is_known and not self.task.packs_text:
            measured, earlier, screen = wanted, 0, self._unfitted(history)
        reserve, counts = self._encoded(self._sampler.reserved()), LeftOut()
        if not (held := self._take(reserve, measured, counts, screen)) and history.stages:
            reserve, counts, screen = self._encoded(self._sampler.reserved()), LeftOut(), _whole
            held, self.fitted_share = self._take(reserve, measured, counts), float(measured > 0)
        spare = self._take(reserve, earlier - count_tokens(examples_of(held)), counts, screen)
        further = self._take(
            reserve, is_known * (wanted - measured), counts, self._unfitted(history)
        )
        self.left_out.add(counts)
        return held, spare, further

    def _note_amounts(self, train: int, held_out: int) -> None:
        config = self.config
        allowed, _ = self.history.held_out_tokens(self.fingerprint or "", config.held_out_tokens)
        if max(allowed, held_out) < config.held_out_tokens:
            log(f"Only {held_out:,} tokens are held out, which no earlier step was fitted on.")
        if train < config.tokens_in(0) and not config.is_test:
            again = ", so it is gone over again" * (config.passes > 1)
            log(f"The data gives {train:,} of the {config.tokens:,} tokens asked for{again}.")

    def _too_small(self, tokens: int) -> str:
        return (
            f"{self.options.data} is too small for a sound result: it has {tokens:,} tokens once "
            f"repeats are left out, and at least {self.config.least_tokens:,} are needed."
        )
