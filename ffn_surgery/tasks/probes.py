"""Inputs unlike the data, on which the two models are compared. None is private."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.data.batch import Example, Probe, Sample
from ffn_surgery.data.media import Unusable
from ffn_surgery.data.windows import padded, window_batch
from ffn_surgery.tasks.probing import Change
from ffn_surgery.tasks.samples import SEPARATOR, prompt_example
from ffn_surgery.tasks.task import Task, TokenTask
from ffn_surgery.tasks.texts import ProbeText, probe_texts
from ffn_surgery.tasks.words import readable

_LONGEST_WINDOW, _SHOWN_TOKENS, _ROWS_OF_A_TEXT = 256, 16, 4


def _affordable(task: Task, tokens: int) -> Iterator[tuple[ProbeText, list[int]]]:
    for each in probe_texts():
        if tokens > 0 and (ids := readable(task.tokenizer, each.text)[:_LONGEST_WINDOW]):
            yield each, ids
            tokens -= len(ids)


def of_running_text(task: TokenTask, tokens: int) -> list[Probe]:
    """Each text is one window. What shows it is the text up to the worst prediction."""

    def sample(ids: Tensor, position: int) -> Sample:
        last = ids[max(len(task.opening), position + 1 - _SHOWN_TOKENS) : position + 1]
        return Sample(
            task.tokenizer.decode(last).strip("\ufffd"), prompt_example(ids[: position + 1])
        )

    # The models will go on from any point of it.
    probes, length = [], max(task.length // 2, task.length - task.sample_tokens)
    for text, words in _affordable(task, tokens):
        ids = task.checked_ids(torch.tensor([*task.opening, *words][:length]))
        probes.append(Probe(text.name, window_batch(*padded([ids])), partial(sample, ids)))
    return probes


def of_text_rows(
    task: Task,
    texts_each: int,
    tokens: int,
    encode: Callable[[Sequence[str]], Example],
    show: Callable[[str], Sample | None],
) -> list[Probe]:
    """Each line is a row. A row gives few predictions, so the texts of one kind count together."""

    def sample(row: Sequence[str], position: int) -> Sample | None:
        return show(f" {SEPARATOR} ".join(row))

    probes = []
    for text, _ in _affordable(task, tokens):
        lines = [line.strip() for line in text.text.splitlines() if len(line.strip()) > 8]
        rows = zip(*(lines[offset:] for offset in range(texts_each)), strict=False)
        for row in list(rows)[:_ROWS_OF_A_TEXT]:
            with suppress(Unusable):
                probes.append(Probe(text.kind, task.alone(encode(row)), partial(sample, row)))
    return probes


def of_media(
    task: Task, examples: Sequence[Example], changes: Mapping[str, Change], tokens: int, shows: bool
) -> list[Probe]:
    """The same few examples, changed in each way. Unless it `shows`, no output may be published."""

    def load(example: Example, change: Change, number: int) -> dict[str, Any]:
        return change(example.loaded().inputs, torch.Generator().manual_seed(number))

    def probe(name: str, example: Example, number: int) -> Probe:
        inputs = partial(load, example, changes[name], number)

        def sample(position: int) -> Sample | None:
            shown = Sample(f"example {number}", replace(example.loaded(), inputs=inputs()))
            return shown if shows else None

        batch = replace(task.alone(example), load=lambda: inputs() | task.constants)
        return Probe(name, batch, sample)

    probes = []
    for number, example in enumerate(examples, 1):
        if tokens > 0:
            probes += [probe(name, example, number) for name in changes]
            tokens -= len(changes) * example.tokens
    return probes
