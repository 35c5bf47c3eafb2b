"""Encoded rows, and how they are put into batches."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.data.windows import padded
from ffn_surgery.scratch import IN_MEMORY, Shelf
from ffn_surgery.tasks.batch import Batch

DECODER_IDS = "decoder_input_ids"


@dataclass(frozen=True)
class Example:
    """One row's inputs, as a batch of one. `mask` and `targets` are as in Batch, for one row.

    `reference` is the row's target cell, and `label` is what the task has made of it. The two
    texts of a row share a `pair`. `unanswered` keeps the media of a row that needs a reply written.
    `digests` tell the row in a later stage.
    """

    inputs: dict[str, Any]
    tokens: int
    truncated: bool = False
    mask: Tensor | None = None
    targets: Tensor | None = None
    encoding: Any = None
    texts: tuple[Any, ...] = ()
    reference: Any = None
    label: Any = None
    pair: object = None
    unanswered: Any = None
    digests: tuple[int, ...] = ()


def alike(examples: Sequence[Example], tokens: int) -> Iterator[list[int]]:
    """The indices of groups of about `tokens` tokens, whose inputs have the same shapes.

    So nothing is padded but a decoder's input, where padding comes last and affects nothing.
    """
    shapes: dict[object, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        inputs = {name: value for name, value in example.inputs.items() if name != DECODER_IDS}
        own = tuple((name, getattr(value, "shape", index)) for name, value in inputs.items())
        unmasked = example.inputs.get(DECODER_IDS) if example.mask is None else None
        shapes[own, getattr(unmasked, "shape", None)].append(index)
    for indices in shapes.values():
        group: list[int] = []
        for index in sorted(indices, key=lambda index: examples[index].tokens):
            if group and (len(group) + 1) * examples[index].tokens > tokens:
                yield group
                group = []
            group.append(index)
        yield group


def joined_inputs(group: Sequence[Example]) -> dict[str, Any]:
    inputs = {}
    for name, first in group[0].inputs.items():
        values = [example.inputs[name] for example in group]
        if name == DECODER_IDS and first.ndim == 2:
            inputs[name] = padded([value[0] for value in values])[0]
        else:
            inputs[name] = torch.cat(values) if isinstance(first, Tensor) else first
    return inputs


def shelved(inputs: dict[str, Any], shelf: Shelf) -> dict[str, Any]:
    """Pixels and sound are large. Token ids are not worth a write."""
    return {
        name: shelf.keep(value) if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in inputs.items()
    }


def batches(
    examples: Sequence[Example], tokens: int, constants: dict[str, Any], seed: int, shelf: Shelf
) -> list[Batch]:
    """In random order. `constants` are passed to the model with every batch."""
    groups = [[examples[index] for index in group] for group in alike(examples, tokens)]
    random.Random(seed).shuffle(groups)
    return [batch_of(group, constants, index, shelf) for index, group in enumerate(groups)]


def batch_of(
    group: Sequence[Example], constants: dict[str, Any], seed: int = 0, shelf: Shelf | None = None
) -> Batch:
    masks = [example.mask for example in group if example.mask is not None]
    targets = [example.targets for example in group if example.targets is not None]
    return Batch(
        shelved(joined_inputs(group), shelf or IN_MEMORY.shelf()) | constants,
        examples=len(group),
        tokens=sum(example.tokens for example in group),
        padded=len(set(map(len, masks))) > 1,
        mask=padded(masks)[0] if masks else None,
        targets=padded(targets)[0] if targets else None,
        labels=[example.label for example in group],
        seed=seed,
    )
