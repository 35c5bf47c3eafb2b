"""Encoded rows, and the batches that they make."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ffn_surgery.data.stored import loaded, stored
from ffn_surgery.runtime.device import uploaded
from ffn_surgery.runtime.forward import run

NO_TARGET = -100
DECODER_IDS = "decoder_input_ids"


@dataclass(frozen=True, slots=True)
class Example:
    """One row's inputs, as a batch of one. `mask` and `targets` are as in Batch, for one row.

    `reference` is the row's target cell, and `label` is what the task has made of it. The two
    texts of a row share a `pair`. `unanswered` is what it takes to have a missing target written.
    `digests` tell the row in a later stage.
    """

    inputs: dict[str, Any]
    tokens: int
    truncated: bool = False
    mask: Any = None
    targets: Any = None
    encoding: Any = None
    texts: tuple[Any, ...] = ()
    reference: Any = None
    label: Any = None
    pair: object = None
    unanswered: Any = None
    digests: tuple[int, ...] = ()

    def stored(self, folder: Path) -> "Example":
        return self._with(lambda value: stored(value, self.tokens, folder), encoding=None, texts=())

    def loaded(self) -> "Example":
        return self._with(loaded)

    def _with(self, change: Callable[[Any], Any], **others: Any) -> "Example":
        others |= {"mask": change(self.mask), "targets": change(self.targets)}
        return replace(self, inputs={k: change(v) for k, v in self.inputs.items()}, **others)


@dataclass(frozen=True)
class Batch:
    """One forward pass over some examples. `load` gives its arguments, on the CPU.

    If the model predicts at positions, `mask` (examples, positions) says at which, and `targets`
    holds the token that belongs at each. `labels` has one entry for each example, or None.
    """

    load: Callable[[], dict[str, Any]]
    examples: int
    tokens: int
    padded: bool = False
    mask: Tensor | None = None
    targets: Tensor | None = None
    labels: Sequence[Any] = ()
    seed: int = 0

    @classmethod
    def of(cls, group: Sequence[Example], constants: dict[str, Any], seed: int = 0) -> "Batch":
        """`constants` are passed to the model with every batch."""
        masks = [loaded(example.mask) for example in group if example.mask is not None]
        targets = [loaded(example.targets) for example in group if example.targets is not None]
        return cls(
            lambda: joined_inputs(group) | constants,
            examples=len(group),
            tokens=count_tokens(group),
            padded=len(set(map(len, masks))) > 1,
            mask=pad_sequence(masks, batch_first=True) if masks else None,
            targets=pad_sequence(targets, batch_first=True) if targets else None,
            labels=[example.label for example in group],
            seed=seed,
        )

    def run(self, model: nn.Module) -> Any:
        return run(model, self.load(), self.seed)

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
        rows = outputs[:, -self.mask.shape[1] :].flatten(0, 1)
        if self.mask.all():
            return rows
        # Given the mask itself, a GPU would have to say how many rows it picks.
        return rows.index_select(0, uploaded(self.mask.flatten().nonzero()[:, 0], rows.device))

    def in_parts(self, tokens: int) -> list["Batch"]:
        """Of about these many tokens, or of one example each."""
        size = max(1, self.examples * tokens // self.tokens)
        if size >= self.examples:
            return [self]
        return [
            self._part(at, min(at + size, self.examples)) for at in range(0, self.examples, size)
        ]

    def _part(self, start: int, end: int) -> "Batch":
        def rows(value: Any) -> Any:
            # An example may have several rows of an argument, as it has of patches.
            if not isinstance(value, Tensor) or not value.ndim or len(value) % self.examples:
                return value
            each = len(value) // self.examples
            return value[start * each : end * each]

        tokens = self.tokens * end // self.examples - self.tokens * start // self.examples
        return replace(
            self,
            load=lambda: {name: rows(value) for name, value in self.load().items()},
            examples=end - start,
            tokens=tokens,
            mask=rows(self.mask),
            targets=rows(self.targets),
            labels=self.labels[start:end],
        )


class Sample(NamedTuple):
    """An input whose outputs a report may show."""

    shown: str
    example: Example


class Probe(NamedTuple):
    """One input of the kind `name`. `sample` shows it, given the number of its worst prediction."""

    name: str
    batch: Batch
    sample: Callable[[int], Sample | None]


def count_tokens(parts: Iterable[Batch | Example]) -> int:
    return sum(part.tokens for part in parts)


def in_parts(batches: Iterable[Batch], tokens: int) -> list[Batch]:
    return [part for batch in batches for part in batch.in_parts(tokens)]


def heaviest(batches: Iterable[Batch]) -> list[Batch]:
    """Those that could need the most memory: for attention, and for all else."""
    every = list(batches)
    longest = max(every, key=lambda batch: batch.tokens**2 / batch.examples)
    largest = max(every, key=lambda batch: batch.tokens)
    return [longest, largest] if largest.tokens > longest.tokens else [longest]


def leading(batches: Sequence[Batch], tokens: float) -> Sequence[Batch]:
    """The fewest that hold these tokens, and at least one."""
    totals = accumulate(batch.tokens for batch in batches)
    return batches[: 1 + sum(total < tokens for total in totals)]


def alike(examples: Sequence[Example], tokens: int) -> Iterator[list[Example]]:
    """Groups of about `tokens` tokens, whose inputs have the same shapes.

    So nothing is padded but a decoder's input, where padding comes last and affects nothing.
    """
    shapes: dict[object, list[Example]] = defaultdict(list)
    for index, example in enumerate(examples):
        own = {name: getattr(value, "shape", index) for name, value in example.inputs.items()}
        if example.mask is not None:
            own.pop(DECODER_IDS, None)
        shapes[tuple(own.items())].append(example)
    for same in shapes.values():
        group: list[Example] = []
        for example in sorted(same, key=lambda example: example.tokens):
            if group and (len(group) + 1) * example.tokens > tokens:
                yield group
                group = []
            group.append(example)
        yield group


def joined_inputs(group: Sequence[Example]) -> dict[str, Any]:
    inputs = {}
    for name in group[0].inputs:
        values = [loaded(example.inputs[name]) for example in group]
        if name == DECODER_IDS and values[0].ndim == 2:
            inputs[name] = pad_sequence([value[0] for value in values], batch_first=True)
        else:
            inputs[name] = torch.cat(values) if torch.is_tensor(values[0]) else values[0]
    return inputs


def collate(
    examples: Sequence[Example], tokens: int, constants: dict[str, Any], seed: int
) -> list[Batch]:
    """In random order."""
    random.Random(seed).shuffle(groups := list(alike(examples, tokens)))
    return [Batch.of(group, constants, index) for index, group in enumerate(groups)]
