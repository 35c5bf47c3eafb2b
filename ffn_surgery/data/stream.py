"""The batches of every command. They follow from the seed and the step, whoever reads them."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field

from ffn_surgery.data.batch import Batch, Probe, count_tokens, in_parts, leading
from ffn_surgery.data.dataset import Dataset, Round, StreamConfig
from ffn_surgery.data.encoder import Encoder, Wanted
from ffn_surgery.data.history import Earlier, UsedRows
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.row_dataset import RowDataset
from ffn_surgery.data.sampler import Fingerprint
from ffn_surgery.data.text_dataset import BenchmarkText, GeneratedText, TextDataset
from ffn_surgery.errors import SurgeryError, writing
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.progress import log

_FOLDER_PREFIX = "ffn_surgery.examples."
# Long enough to find batches of one shape, and for windows to mix many documents.
ROUND_TOKENS = {"text": 1 << 20, "rows": 1 << 18, "batches": 64}
_MOST_PROBE_TOKENS = 8192

# Takes the rows that each source gave.
type NoteRows = Callable[[Sequence[UsedRows]], None]


def round_tokens(task: Encoder) -> int:
    """How much of a long run's data is prepared at once."""
    least = ROUND_TOKENS["batches"] * task.options.batch_tokens
    return max(least, ROUND_TOKENS["text" if task.packs_text else "rows"])


class StreamState(BaseModel, frozen=True):
    """`batches` of the round are used. It began with the run `begun_at`, at `start` in the first
    source's order and at `other_starts` in the others'.

    The counts of rows are of the rounds between the first and this. `read` tells the data from any
    other.
    """

    round: int = 0
    start: int = 0
    other_starts: tuple[int, ...] = ()
    begun_at: float = 0.0
    batches: int = 0
    skipped_rows: dict[str, int] = Field(default_factory=dict)
    truncated_rows: int = 0
    read: Fingerprint | None = None


class SourceUse(BaseModel, frozen=True):
    """What a report says of one of several sources."""

    data: str
    fingerprint: str | None
    share: float
    measured_tokens: int


class Step(NamedTuple):
    """Once it is taken, the run is this far `done`, and goes on from `state`."""

    batches: list[Batch]
    done: float
    state: StreamState


class Measured(NamedTuple):
    """One source's held-out or test batches. The first `counted` are its share of the whole."""

    task: Any
    batches: Sequence[Batch]
    counted: int


class Stream:
    """Each source is a task, whose options name its data, with its share of the tokens.

    Entering it reads and checks the data. `start` does what needs the original. It ends with the
    budget, or with the last pass over any source, so that the shares hold. Once it has started, it
    has what is `measured` of each source, and `probes`.
    """

    def __init__(self, config: StreamConfig, sources: Mapping[Any, float]) -> None:
        self.config, self._tasks, self.state = config, [*sources], StreamState()
        self.datasets: list[Dataset] = []
        self._shares = [weight / sum(sources.values()) for weight in sources.values()]
        self._folder: TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        config, folder = self.config, self.config.world.on_main(self._make_folder)
        try:
            self.datasets = [_kind(task, config)(task, config, folder) for task in self._tasks]
            can_be_probed = all(each.task.can_be_probed(each.layout) for each in self.datasets)
            self._breadth = config.breadth * can_be_probed
            self._read()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _read(self) -> None:
        """Sources may share rows, so none trains on what another holds out."""
        read: list[Earlier] = []
        for dataset, share in zip(self.datasets, self._shares, strict=True):
            dataset.config = _share_of(self.config, share, self._breadth)
            dataset.history = self.config.history.plus(() if self.config.is_test else read)
            dataset.read()
            if dataset.fingerprint in {each.fingerprint for each in read} - {None}:
                raise SurgeryError(
                    f"{dataset.options.data} holds the same data as an earlier source.",
                    "Give it once, with a greater weight.",
                )
            read.append(Earlier(dataset.fingerprint, 0, dataset.used))
        for index, dataset in enumerate(self.datasets):
            dataset.history = dataset.history.plus(read[index + 1 :])
        if self._breadth:
            log(
                f"{self._breadth:.1%} of the tokens probe what the data lacks; --breadth sets that."
            )

    def __exit__(self, *_: object) -> None:
        for dataset in self.datasets:
            dataset.loaders.close()
        if self._folder:
            self._folder.cleanup()

    def _make_folder(self) -> Path:
        # A run that was killed has left its own.
        for stale in self.config.folder.glob(f"{_FOLDER_PREFIX}*") if self.config.folder else ():
            shutil.rmtree(stale, ignore_errors=True)
        with writing(self.config.folder):
            self._folder = TemporaryDirectory("", _FOLDER_PREFIX, self.config.folder, True)
        return Path(self._folder.name)

    def start(
        self,
        model: Any,
        state: StreamState | None = None,
        writers: World | None = None,
        with_model: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    ) -> Round:
        """The first round, even if `state` is of a later one. `writers` share what the original
        `model` must write, inside `with_model`.
        """
        config, how = self.config, (model, writers or self.config.world)

        def first() -> list[Round]:
            rounds = [each.first_round(*how) for each in self.datasets]
            self.measured = [*map(self._measured, self.datasets, rounds, self._shares)]
            tested = sum(count_tokens(each.batches) for each in self.measured)
            tokens = config.held_out_tokens or min(_MOST_PROBE_TOKENS, tested)
            self.probes: list[Probe] = self.datasets[0].probes(model, tokens * config.has_probes)
            return self._with_probing(rounds, 0, *how)

        def later(at: StreamState) -> list[Round]:
            starts = zip(self.datasets, (at.start, *at.other_starts), strict=True)
            rounds = [each.later_round(at.round, start, *how) for each, start in starts]
            return self._with_probing(rounds, at.round, *how)

        self._first = with_model(first)
        self._later = lambda at: with_model(lambda: later(at))
        self._enter(state or self.state)
        if not config.round_tokens:
            for dataset in self.datasets:
                dataset.loaders.close()
        held_out = [batch for _, each, counted in self.measured for batch in each[:counted]]
        return _mixed(self._first)._replace(held_out=[] if config.is_test else held_out)

    def _measured(self, dataset: Dataset, first: Round, share: float) -> Measured:
        batches = first.batches if self.config.is_test else first.held_out
        if self.config.is_test or share >= RECIPE.least_held_out_share:
            return Measured(dataset.task, batches, len(batches))
        counted = leading(batches, share * self.config.held_out_tokens)
        return Measured(dataset.task, batches, len(counted))

    def _with_probing(
        self, rounds: list[Round], number: int, model: Any, writers: World
    ) -> list[Round]:
        """One more round, of what the sources leave of the budget. Short data gets less."""
        config, first, data = self.config, self.datasets[0], _mixed(rounds).batches
        asked = sum(each.config.tokens_in(number) for each in self.datasets)
        tokens = round((config.tokens_in(number) - asked) * min(1, count_tokens(data) / asked))
        if not self._breadth or tokens < 1:
            return rounds
        passes = 1 if config.calibrates else RECIPE.probing_passes
        config.cache.depends_on([each.fingerprint for each in self.datasets])
        wanted = Wanted(tokens, passes, first.salt("probing", number), writers, config.cache)
        return [*rounds, Round(first.task.probing(model, data, first.layout, wanted), LeftOut())]

    def measure_in_parts(self, tokens: int) -> None:
        self.measured = [
            Measured(task, in_parts(batches, tokens), len(in_parts(batches[:counted], tokens)))
            for task, batches, counted in self.measured
        ]

    def account(self) -> dict[str, Any]:
        """The fields that a report gives its data."""
        datasets, left_out = self.datasets, self._left_out_since_the_first()
        for dataset in datasets:
            left_out.add(dataset.left_out)
        return {
            "data": ", ".join(dict.fromkeys(each.name for each in datasets)),
            "fingerprint": "; ".join(filter(None, (each.fingerprint for each in datasets))) or None,
            "sources": tuple(
                SourceUse(
                    data=dataset.name,
                    fingerprint=dataset.fingerprint,
                    share=share,
                    measured_tokens=count_tokens(measured.batches),
                )
                for dataset, share, measured in zip(
                    datasets, self._shares, self.measured, strict=True
                )
                if len(datasets) > 1
            ),
            "breadth": self._breadth,
            "fitted_share": max(each.fitted_share for each in datasets),
            "skipped_rows": dict(+left_out.rows),
            "skipped_files": dict(left_out.files),
            "truncated_rows": left_out.truncated,
        }

    def steps(self, batches_each: int, note: NoteRows = lambda rows: None) -> Iterator[Step]:
        """`note` is told each round's `rows` before any of them is trained on."""
        batches = self._batches(note)
        while group := list(islice(batches, batches_each)):
            yield Step([batch for batch, _ in group], group[-1][1], self.state)

    def _batches(self, note: NoteRows) -> Iterator[tuple[Batch, float]]:
        while True:
            note(self.rows)
            batches, begun_at = self._round.batches, self.state.begun_at
            left = [*accumulate((batch.tokens for batch in reversed(batches)), initial=0)][::-1]
            for index in range(self.state.batches, len(batches)):
                self.state = self.state.model_copy(update={"batches": index + 1})
                share_left = left[index + 1] / left[0]
                yield batches[index], self._ends_at - (self._ends_at - begun_at) * share_left
            if self._ends_at == 1:
                return
            left_out = self._left_out_since_the_first()
            self._enter(
                StreamState(
                    round=self.state.round + 1,
                    start=self._ends[0],
                    other_starts=tuple(self._ends[1:]),
                    begun_at=self._ends_at,
                    skipped_rows=+left_out.rows,
                    truncated_rows=left_out.truncated,
                )
            )

    def _left_out_since_the_first(self) -> LeftOut:
        left_out = LeftOut(Counter(self.state.skipped_rows), truncated=self.state.truncated_rows)
        return left_out.add(self._round.left_out) if self.state.round else left_out

    def _enter(self, state: StreamState) -> None:
        rounds = self._later(state) if state.round else self._first
        self._round, own = _mixed(rounds), rounds[: len(self.datasets)]
        self.rows, self._ends = [each.rows for each in own], [each.end for each in own]
        progress = [each.progress(end) for each, end in zip(self.datasets, self._ends, strict=True)]
        spent = (state.round + 1) * self.config.tokens_in(0) / self.config.tokens
        self._ends_at = min(1.0, max(spent, *(share for share, _ in progress)))
        read = Fingerprint(*map(sum, zip(*(read for _, read in progress), strict=True)))
        self.state = state.model_copy(update={"read": read})


def _kind(task: Encoder, config: StreamConfig) -> type[Dataset]:
    if not task.packs_text:
        return RowDataset
    if not task.options.data:
        return GeneratedText
    return BenchmarkText if config.is_test else TextDataset


def held_out_of(tokens: int, share: float) -> int:
    """How many a source with this share holds out."""
    return math.ceil(tokens * max(share, RECIPE.least_held_out_share))


def _share_of(config: StreamConfig, share: float, breadth: float) -> StreamConfig:
    def part(tokens: int) -> int:
        return max(1, round(share * (1 - breadth) * tokens))

    return replace(
        config,
        tokens=part(config.tokens),
        round_tokens=config.round_tokens and part(config.round_tokens),
        least_tokens=min(math.ceil(share * config.least_tokens), part(config.tokens)),
        held_out_tokens=held_out_of(config.held_out_tokens, share),
    )


def _mixed(rounds: Sequence[Round]) -> Round:
    """Each source's batches are spread evenly over the round."""
    places = [((n + 0.5) / len(r.batches), b) for r in rounds for n, b in enumerate(r.batches)]
    left_out = LeftOut()
    for each in rounds:
        left_out.add(each.left_out)
    return Round(
        [batch for _, batch in sorted(places, key=lambda pair: pair[0])],
        left_out,
        rows=UsedRows.joined([each.rows for each in rounds]),
    )
