"""Which errors in an MLP's output change the model's predictions: by row, direction and unit."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.data.batch import Batch, count_tokens, heaviest, in_parts, leading
from ffn_surgery.errors import SurgeryError
from ffn_surgery.modeling_swiglu import module_at
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.device import fast_products, flushing_denormals
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.runtime.offload import IN_MEMORY, Offload, TensorStore
from ffn_surgery.runtime.progress import log, progress
from ffn_surgery.runtime.room import fits, largest_that_fits
from ffn_surgery.runtime.step_cache import Entry, StepCache
from ffn_surgery.surgery.site import Site
from ffn_surgery.surgery.taps import spilling, tapped
from ffn_surgery.tasks.task import Task

_LEAST_DISTINCT_ROWS, _TOKENS_PER_DISTINCT_ROW = 128, 1000


@dataclass(frozen=True)
class Calibration:
    """What a conversion runs its models on, and where that work is done and kept."""

    task: Task
    batches: Sequence[Batch]
    sites: Sequence[Site]
    seed: int = 0
    offload: Offload = IN_MEMORY
    cache: StepCache = field(default_factory=StepCache)
    world: World = ONE_PROCESS


@dataclass(frozen=True)
class Sensitivity:
    """`metric` is the Fisher metric, (d, d). `sizes` has each row's gradient norm, and `counts`
    how many of those rows each batch gave.

    The metric is an average over rows. A unit's `leverage` is how much more its output matters in
    the rows where it fires. An MLP is `irregular` if some pass did not call it exactly once.
    """

    metric: Tensor
    leverage: Tensor
    sizes: Tensor
    counts: Tensor
    irregular: Tensor

    def _measured(self, index: int, count: int) -> Tensor | None:
        start = int(self.counts[:index].sum())
        return self.sizes[start : start + count] if self.counts[index] == count else None

    def real_rows(self, index: int, batch: Batch, count: int) -> Tensor:
        """Padding has no gradient, wherever and in whatever order an MLP sees it."""
        sizes = self._measured(index, count) if batch.padded else None
        return torch.ones(count, dtype=torch.bool) if sizes is None else sizes > 0

    def importance(self, index: int, count: int) -> Tensor:
        """One draw of a gradient is noisy, and errors are not small, so this is not squared."""
        sizes = self._measured(index, count)
        return torch.zeros(count) if sizes is None else sizes


def with_floor(importance: Tensor) -> Tensor:
    """Weights with a mean of 1."""
    weights = importance / importance.mean().clamp(min=1e-30) + RECIPE.weight_floor
    return weights / weights.mean()


def gradient_tokens(tokens: int, features: int, even: bool) -> int:
    """Where tokens differ in how much they matter, as a class token does, all are measured."""
    wanted = max(
        RECIPE.fisher_rows_per_feature * features,
        min(RECIPE.fisher_most_tokens, int(RECIPE.fisher_share * tokens)),
    )
    return min(tokens, wanted) if even else tokens


class _Meter:
    """Sums over the gradients at one site."""

    def __init__(self, site: Site, even: bool, store: TensorStore) -> None:
        self.even, self.counting, self.irregular = even, True, False
        self.metric = store.keep(torch.zeros(site.features, site.features))
        # Of each unit's square, of its gradient's square, and of their product.
        self.activity, self.slope, self.effect = torch.zeros(3, site.hidden, dtype=torch.float64)
        self.sizes: list[Tensor] = []
        self.counts: list[int] = []
        self.distinct: set[float] = set()
        self.calls: list[Tensor] = []

    def before(self, module: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
        call = len(self.calls)

        def watch(units: Tensor, gradient: Tensor) -> None:
            sizes = self.calls[call].to(units)
            if self.counting and sizes.any():
                usual = sizes[sizes > 0].median()
                weights = (sizes / usual).clamp(max=1) if self.even else sizes
                squares, slopes = units.square(), self._tempered(gradient, sizes).square()
                self.activity += (weights @ squares).cpu()
                self.slope += slopes.sum(0).cpu()
                self.effect += slopes.mul_(squares).sum(0).cpu()

        return tapped(args[0], watch), *args[1:]

    def after(self, module: object, args: object, output: Tensor) -> Tensor:
        if len(self.distinct) < _LEAST_DISTINCT_ROWS:
            self.distinct.update(output.detach().sum(-1).flatten()[:1000].tolist())
        call = len(self.calls)
        self.calls.append(torch.zeros(output.shape[:-1].numel()))

        def watch(_: Tensor, gradient: Tensor) -> None:
            sizes = gradient.norm(dim=1)
            self.calls[call] = sizes.cpu()
            if self.counting:
                gradient = self._tempered(gradient, sizes)
                self.metric += (gradient.T @ gradient).cpu()

        return tapped(output, watch)

    def _tempered(self, gradient: Tensor, sizes: Tensor) -> Tensor:
        return gradient if self.even else gradient * sizes.clamp(min=1e-20).rsqrt()[:, None]

    def end_batch(self, measured: bool) -> None:
        self.irregular |= measured and len(self.calls) != 1
        self.sizes += self.calls
        self.counts.append(sum(map(len, self.calls)))
        self.calls = []

    def merge(self, world: World, batches: int) -> None:
        """Take in what the other processes measured of their batches."""
        if world.size == 1:
            return
        for sums in (self.metric, self.activity, self.slope, self.effect):
            sums.copy_(world.all_reduce(sums))
        parts = torch.cat([torch.zeros(0), *self.sizes]).split(self.counts)
        mine = [part.clone() for part in parts], self.distinct, self.irregular
        sizes, distinct, irregular = zip(*world.all_gather(lambda: mine), strict=True)
        self.sizes = world.in_order(sizes, batches)
        self.counts = [len(each) for each in self.sizes]
        self.distinct, self.irregular = set().union(*distinct), any(irregular)

    def result(self) -> Sensitivity:
        felt = self.effect / self.slope.clamp(min=1e-300)
        felt *= self.activity.sum() / felt.sum()
        doubt = RECIPE.doubtful_activity * self.activity.median() + 1e-6 * self.activity.mean()
        leverage = (felt + doubt) / (self.activity + doubt)
        leverage = (leverage / leverage.median()).nan_to_num(1, 1, 1).clamp(RECIPE.least_leverage)
        sizes, counts = torch.cat([torch.zeros(0), *self.sizes]), torch.tensor(self.counts)
        irregular = torch.tensor(self.irregular)
        return Sensitivity(self.metric, leverage.float(), sizes, counts, irregular)


def within_memory(model: PreTrainedModel, on: Calibration) -> Calibration:
    """With batches that are halved until the gradient pass, which needs the most, fits."""
    if model.device.type == "cpu":
        return on
    largest = max(batch.tokens for batch in on.batches)

    def attempt(tokens: int) -> bool:
        alone = replace(on, batches=heaviest(in_parts(on.batches, tokens)), world=ONE_PROCESS)
        with fast_products(model.device):
            return all(
                on.world.all_gather(lambda: fits(lambda: _measure(model, alone, "Trying a batch")))
            )

    if (tokens := largest_that_fits(largest, attempt)) < largest:
        log(f"Batches are cut to {tokens:,} tokens, to fit on {model.device}.")
    return replace(on, batches=in_parts(on.batches, tokens))


@flushing_denormals()
def sensitivities(model: PreTrainedModel, on: Calibration) -> dict[Site, Sensitivity]:
    def measure() -> Entry:
        with fast_products(model.device):
            meters = _measure(model, on, "Measuring sensitivity")
        _require_exercised(meters, count_tokens(on.batches))
        results = enumerate(vars(meter.result()) for meter in meters.values())
        return {f"{index} {name}": each[name] for index, each in results for name in each}

    fields: dict[int, Entry] = defaultdict(dict)
    store = on.offload.store()
    for key, tensor in on.cache.load_or_compute("measuring sensitivity", measure).items():
        index, name = key.split()
        fields[int(index)][name] = store.keep(tensor)
    return {site: Sensitivity(**fields[index]) for index, site in enumerate(on.sites)}


def _measure(model: PreTrainedModel, on: Calibration, title: str) -> dict[Site, _Meter]:
    task, batches, sites, offload, world = on.task, on.batches, on.sites, on.offload, on.world
    tokens = gradient_tokens(count_tokens(batches), max(s.features for s in sites), task.even)
    counted = len(leading(batches, tokens))
    mine = world.shard(range(len(batches)))
    wanted = [index < counted or batches[index].padded for index in mine]
    store, generator = offload.weight_store(), torch.Generator().manual_seed(on.seed + world.rank)
    meters = {site: _Meter(site, task.even, store) for site in sites}
    with ExitStack() as stack, torch.enable_grad():
        advance = stack.enter_context(progress(title, sum(wanted)))
        for site, meter in meters.items():
            second = module_at(model, site.second)
            stack.enter_context(second.register_forward_pre_hook(meter.before))
            stack.enter_context(second.register_forward_hook(meter.after))
        for index, measured in zip(mine, wanted, strict=True):
            for meter in meters.values():
                # Later batches are measured only to find their padding.
                meter.counting = index < counted
            if measured:
                with spilling(model, offload):
                    predicted = task.predict(model, batches[index])
                loss = task.loss.probe(predicted, generator)
                if loss.requires_grad:
                    loss.backward()
                del predicted, loss
                advance(1)
            for meter in meters.values():
                meter.end_batch(measured)
    for meter in meters.values():
        meter.merge(world, len(batches))
    return meters


def _require_exercised(meters: dict[Site, _Meter], tokens: int) -> None:
    """A tower that the data hardly reaches would be fitted to nothing, and measured on the same."""
    least = max(1, min(_LEAST_DISTINCT_ROWS, tokens // _TOKENS_PER_DISTINCT_ROW))
    for site, meter in meters.items():
        if not site.routed and len(meter.distinct) < least:
            raise SurgeryError(
                f"The data gives {site.first} only {len(meter.distinct)} different inputs.",
                "Give data that varies what this part of the model sees, or leave the part as it "
                f"is with `--exclude {site.layer.rpartition('.')[0]}`.",
            )
