"""Batches, and what a command asks of its data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ffn_surgery.config import FitOptions
from ffn_surgery.data.deck import Deal, Deck
from ffn_surgery.data.history import History, UsedRows
from ffn_surgery.forward import run
from ffn_surgery.journal import Journal
from ffn_surgery.progress import log
from ffn_surgery.scratch import IN_MEMORY, Scratch
from ffn_surgery.team import SOLO, Team

if TYPE_CHECKING:
    from ffn_surgery.tasks.samples import Sample

NO_TARGET = -100


@dataclass(frozen=True)
class Batch:
    """The arguments of one forward pass over some examples. Its tensors stay on the CPU.

    If the model predicts at positions, `mask` (examples, positions) says at which, and `targets`
    holds the token that belongs at each. `labels` has one entry for each example, or None.
    """

    inputs: dict[str, Any]
    examples: int
    tokens: int
    padded: bool = False
    mask: Tensor | None = None
    targets: Tensor | None = None
    labels: Sequence[Any] = ()
    seed: int = 0

    def run(self, model: nn.Module) -> Any:
        return run(model, self.inputs, self.seed)

    @property
    def predictions(self) -> int:
        """How much the batch counts for in a mean loss."""
        return self.examples if self.mask is None else int(self.mask.sum())

    @property
    def wanted_tokens(self) -> Tensor:
        """The target of each prediction."""
        return torch.zeros(0).long() if self.targets is None else self.targets[self.mask]

    def at_mask(self, outputs: Tensor) -> Tensor:
        """(predictions, k) from (examples, positions, k). Some models prepend positions."""
        if self.mask is None:
            return outputs.flatten(0, -2)
        outputs = outputs[:, -self.mask.shape[1] :]
        return outputs.flatten(0, 1) if self.mask.all() else outputs[self.mask.to(outputs.device)]


def take_tokens(batches: Sequence[Batch], tokens: int) -> list[Batch]:
    """The fewest leading batches that hold this many tokens."""
    taken: list[Batch] = []
    for batch in batches:
        if tokens <= 0:
            break
        taken.append(batch)
        tokens -= batch.tokens
    return taken


def count_tokens(batches: Sequence[Batch]) -> int:
    return sum(batch.tokens for batch in batches)


@dataclass(frozen=True)
class Corpus:
    """Batches to fit on, batches that no fit ever sees, and the rows that were not used whole.

    For a budget that streams, `train` is the first round, which used the `deck` up to `taken`.
    `later(round, taken, tokens)` gives another.
    """

    train: list[Batch]
    held_out: list[Batch]
    source: str
    skipped_rows: Mapping[str, int] = field(default_factory=dict)
    truncated_rows: int = 0
    deck: Deck[Any] | None = None
    taken: int = 0
    later: Callable[[int, int, int], "Corpus"] | None = None
    samples: Sequence["Sample"] = ()
    skipped_files: Mapping[str, int] = field(default_factory=dict)
    fingerprint: str | None = None
    rows: UsedRows = field(default_factory=UsedRows)
    # Of what is measured: the test set, or else the held-out batches.
    fitted_share: float = 0.0

    def account(self) -> dict[str, Any]:
        """The fields that a report gives its data."""
        return {
            "data": self.source,
            "fingerprint": self.fingerprint,
            "skipped_rows": {why: count for why, count in self.skipped_rows.items() if count},
            "skipped_files": dict(self.skipped_files),
            "fitted_share": self.fitted_share,
            "truncated_rows": self.truncated_rows,
        }


@dataclass(frozen=True)
class Demand:
    """What a command wants of its data. Each `purpose` draws a different sample.

    Images and clips may wait in `scratch`, and text that a model wrote in `journal`. With a
    `round_tokens` the data streams: it comes in rounds of that size, which `readers` share,
    and its rows wait in `spool`. A fit on few tokens wants the most `varied`, where training and
    measuring want a fair sample. `samples` are the user's, and None if no report will show any.
    """

    purpose: str
    least_tokens: int
    held_out_tokens: int
    scratch: Scratch = IN_MEMORY
    journal: Journal = field(default_factory=Journal)
    round_tokens: int | None = None
    readers: Team = SOLO
    spool: Path | None = None
    labelled: bool = False
    varied: bool = False
    samples: Sequence[str] | None = None
    history: History = field(default_factory=History)

    @classmethod
    def of(cls, options: FitOptions, purpose: str, least_tokens: int, **fields: Any) -> "Demand":
        """A budget that the user chose is honoured, even below what data must otherwise give."""
        if options.tokens < least_tokens:
            log(f"{options.tokens:,} tokens are too few for a good fit; this is only a trial run.")
        least = min(least_tokens, options.tokens // 2)
        return cls(purpose, least, options.held_out_tokens, samples=options.sample, **fields)

    def deal(self, tokens: int) -> Deal:
        """What to draw first, of a budget of this many tokens."""
        first = min(tokens, self.round_tokens or tokens)
        return Deal(
            self.purpose, first, self.held_out_tokens, self.readers, self.spool, self.history
        )

    def shortfall(self, tokens: int) -> str:
        return (
            f"The data is too small for a sound result: it has {tokens:,} tokens once repeats "
            f"are left out, and at least {self.least_tokens:,} are needed."
        )

    def note_held_out(self, fingerprint: str, tokens: int) -> None:
        capped = self.history.held_out_tokens(fingerprint, self.held_out_tokens)[0]
        if max(capped, tokens) < self.held_out_tokens:
            log(f"Only {tokens:,} tokens are held out, which no earlier step was fitted on.")

    @property
    def is_test(self) -> bool:
        """A test set is read as it is, with its labels, and nothing is held out of it."""
        return not self.held_out_tokens


TEST_SET = Demand("evaluate", least_tokens=1, held_out_tokens=0)
