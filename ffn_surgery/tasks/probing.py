"""Inputs that probe what a model knows beyond its data, to be fitted on beside that data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from random import Random
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.utils.rnn import pad_sequence

from ffn_surgery.data.batch import Batch
from ffn_surgery.data.encoder import Wanted
from ffn_surgery.data.generated import FREE, continued
from ffn_surgery.data.windows import shuffled, window_batches, windows
from ffn_surgery.recipe import RECIPE
from ffn_surgery.tasks.task import Task
from ffn_surgery.tasks.texts import openings
from ffn_surgery.tasks.words import Neighbourhoods, rarest, readable

type Inputs = dict[str, Any]
type Change = Callable[[Inputs, Generator], Inputs]


class Leads:
    """Runs of tokens that lead away from the data: the package's openings, and the neighbours of
    words that the data lacks.
    """

    def __init__(self, task: Task, model: Any, data: Sequence[Batch]) -> None:
        lacking = rarest(task.words, (batch.load()["input_ids"] for batch in data))
        self._neighbourhoods = Neighbourhoods(model, task.words, lacking)
        texts = (readable(task.tokenizer, text) for text in openings())
        self._openings = [task.checked_ids(torch.tensor(ids)) for ids in texts if ids]

    def drawn(self, rows: int, neighbours: int, generator: Generator) -> list[Tensor]:
        count = len(self._openings)
        near = self._neighbourhoods.drawn(rows, neighbours, generator)
        opens = torch.rand(rows, generator=generator) < RECIPE.openings_share * bool(count)
        order = cycle(torch.randperm(count, generator=generator).tolist())
        pairs = zip(near, opens, strict=True)
        return [self._openings[next(order)] if is_opening else each for each, is_opening in pairs]


def written(task: Task, model: Any, data: Sequence[Batch], wanted: Wanted) -> list[Batch]:
    """A causal language model goes on from each lead. Writing is slow, so it may serve again."""
    leads, length = Leads(task, model, data), min(RECIPE.probing_length, task.length)
    start = torch.tensor(task.opening, dtype=torch.long)

    def prompts(rows: int, generator: Generator) -> Tensor:
        drawn = leads.drawn(rows, RECIPE.prompt_neighbours, generator)
        cut = [torch.cat([start, lead])[: length // 2] for lead in drawn]
        return pad_sequence(cut, batch_first=True, padding_value=FREE)

    def write() -> dict[str, Tensor]:
        samples = math.ceil(wanted.tokens / wanted.passes / (length - len(start)))
        return {
            "ids": continued(model, task, prompts, (samples, length), wanted.salt, wanted.writers)
        }

    ids = wanted.cache.load_or_compute("writing probing text", write)["ids"]
    ids, rng = ids[:, len(start) :].flatten(), Random(wanted.salt)
    starts = [0, *(rng.randrange(len(ids)) for _ in range(wanted.passes - 1))]
    stream = torch.cat([ids.roll(each) for each in starts])[: wanted.tokens]
    cut = windows(stream, wanted.tokens, length, task.options.batch_tokens, task.opening, short=())
    return window_batches(shuffled(cut, wanted.salt))


def rewording(task: Task, model: Any, data: Sequence[Batch], wanted: Wanted) -> Change:
    """Each row's words, from some point on, give way to a lead. Any other token stays."""
    # Drawn now, since a sharded model's table is not at hand later.
    generator = Generator().manual_seed(Random(wanted.salt).getrandbits(63))
    count = min(RECIPE.most_leads, wanted.tokens)
    leads = Leads(task, model, data).drawn(count, RECIPE.row_neighbours, generator)
    stream = torch.cat(leads)

    def change(inputs: Inputs, generator: Generator) -> Inputs:
        ids, places = inputs["input_ids"], torch.arange(inputs["input_ids"].shape[1])
        starts = torch.randint(len(stream), (len(ids), 1), generator=generator)
        # Half of the rows are replaced whole.
        cuts = torch.randint(-len(places), len(places), (len(ids), 1), generator=generator)
        new = stream[(starts + places) % len(stream)]
        gives_way = torch.isin(ids, task.words) & torch.isin(new, task.words) & (places >= cuts)
        return inputs | {"input_ids": new.where(gives_way, ids)}

    return change


def changed_copies(data: Sequence[Batch], changes: Sequence[Change], wanted: Wanted) -> list[Batch]:
    """Of batches drawn at random. Their labels no longer hold."""

    def load(batch: Batch, change: Change, seed: int) -> Inputs:
        return change(batch.load(), Generator().manual_seed(seed))

    rng, copies, left = Random(wanted.salt), list[Batch](), wanted.tokens
    smallest, order = min(batch.tokens for batch in data), cycle(rng.sample(data, len(data)))
    while smallest < 2 * left:
        batch = next(each for each in order if each.tokens < 2 * left)
        changed = partial(load, batch, changes[len(copies) % len(changes)], rng.getrandbits(63))
        copies.append(replace(batch, load=changed, labels=[None] * batch.examples))
        left -= batch.tokens
    return copies
