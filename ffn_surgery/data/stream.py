"""The batches of every command. They follow from the seed and the step, whoever reads them."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field

from ffn_surgery.data.batch import Batch
from ffn_surgery.data.dataset import Dataset, Round, StreamConfig
from ffn_surgery.data.encoder import Encoder
from ffn_surgery.data.history import UsedRows
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.row_dataset import RowDataset
from ffn_surgery.data.sampler import Fingerprint
from ffn_surgery.data.text_dataset import BenchmarkText, GeneratedText, TextDataset
from ffn_surgery.errors import writing
from ffn_surgery.runtime.distributed import World

_FOLDER_PREFIX = "ffn_surgery.examples."
# Long enough to find batches of one shape, and for windows to mix many documents.
ROUND_TOKENS = {"text": 1 << 20, "rows": 1 << 18, "batches": 64}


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


class Step(NamedTuple):
    """Once it is taken, the run is this far `done`, and goes on from `state`."""

    batches: list[Batch]
    done: float
    state: StreamState


class Stream:
    """Each source is a task, whose options name its data, with its share of the tokens.

    Entering it reads and checks the data. `start` does what needs the original. It ends with the
    budget, or with the last pass over any source, so that the shares hold.
    """

    def __init__(self, config: StreamConfig, sources: Mapping[Encoder, float]) -> None:
        self.config, self._sources, self.state = config, sources, StreamState()
        self.datasets: list[Dataset] = []
        self._folder: TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        folder, total = self.config.world.on_main(self._make_folder), sum(self._sources.values())
        try:
            for task, weight in self._sources.items():
                config = _share_of(self.config, weight / total)
                self.datasets.append(_kind(task, config)(task, config, folder))
                self.datasets[-1].read()
        except BaseException:
            self.__exit__()
            raise
        return self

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
        how = model, writers or self.config.world
        self._first = with_model(lambda: [each.first_round(*how) for each in self.datasets])

        def later(at: StreamState) -> list[Round]:
            starts = zip(self.datasets, (at.start, *at.other_starts), strict=True)
            return [each.later_round(at.round, start, *how) for each, start in starts]

        self._later = lambda at: with_model(lambda: later(at))
        self._enter(state or self.state)
        if not self.config.round_tokens:
            for dataset in self.datasets:
                dataset.loaders.close()
        return _mixed(self._first)

    def account(self) -> dict[str, Any]:
        """The fields that a report gives its data."""
        datasets, left_out = self.datasets, self._left_out_since_the_first()
        for dataset in datasets:
            left_out.add(dataset.left_out)
        return {
            "data": ", ".join(dict.fromkeys(each.name for each in datasets)),
            "fingerprint": "; ".join(filter(None, (each.fingerprint for each in datasets))) or None,
            "fitted_share": max(each.fitted_share for each in datasets),
            "skipped_rows": dict(+left_out.rows),
            "skipped_files": dict(left_out.files),
            "truncated_rows": left_out.truncated,
        }

    def steps(
        self, batches_each: int, note: Callable[[UsedRows], None] = lambda rows: None
    ) -> Iterator[Step]:
        """`note` is told each round's rows before any of them is trained on."""
        batches = self._batches(note)
        while group := list(islice(batches, batches_each)):
            yield Step([batch for batch, _ in group], group[-1][1], self.state)

    def _batches(self, note: Callable[[UsedRows], None]) -> Iterator[tuple[Batch, float]]:
        while True:
            note(self._round.rows)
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
        self._round, self._ends = _mixed(rounds), [each.end for each in rounds]
        progress = [each.progress(end) for each, end in zip(self.datasets, self._ends, strict=True)]
        # Each source's share of the budget is rounded, so the first speaks for all.
        config = self.datasets[0].config
        spent = (state.round + 1) * config.tokens_in(0) / config.tokens
        self._ends_at = min(1.0, max(spent, *(share for share, _ in progress)))
        read = Fingerprint(*map(sum, zip(*(read for _, read in progress), strict=True)))
        self.state = state.model_copy(update={"read": read})


def _kind(task: Encoder, config: StreamConfig) -> type[Dataset]:
    if not task.packs_text:
        return RowDataset
    if not task.options.data:
        return GeneratedText
    return BenchmarkText if config.is_test else TextDataset


def _share_of(config: StreamConfig, share: float) -> StreamConfig:
    names = "tokens", "held_out_tokens", "least_tokens", "round_tokens"
    amounts: Any = {k: max(1, round(share * v)) for k in names if (v := getattr(config, k))}
    return replace(config, **amounts)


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
        held_out=[batch for each in rounds for batch in each.held_out],
    )
