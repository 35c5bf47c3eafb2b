"""Compare two models on each source and each probe, and find where they differ most."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ffn_surgery.data.batch import Probe, Sample
from ffn_surgery.data.stream import Measured
from ffn_surgery.evaluation.compare import LATENCY, observations, summary
from ffn_surgery.runtime.distributed import ONE_PROCESS, World
from ffn_surgery.tasks.statistics import Statistics
from ffn_surgery.tasks.task import Task

# `kl on German` is a metric on one probe, `kl on source 2` on one source, and `worst_kl` of all.
ON, SOURCE, WORST = " on ", "source", "worst_"
_EXAMPLES = 3


class Apart(NamedTuple):
    """The input of one probe at which the models are furthest apart."""

    probe: str
    distance: float
    sample: Sample


def on_sources(
    model: nn.Module, original: nn.Module | None, measured: Sequence[Measured], *how: Any
) -> Statistics:
    """On all the data, and on each of several sources. `how` is as for `observations`."""
    seen = [observations(task, model, original, batches, *how) for task, batches, _ in measured]
    batches = [batch for _, each, counted in measured for batch in each[:counted]]
    counted = [
        one for each, part in zip(seen, measured, strict=True) for one in each[: part.counted]
    ]
    found = summary(measured[0].task, batches, counted)
    for number, (part, each) in enumerate(zip(measured, seen, strict=True), 1):
        own = summary(part.task, part.batches, each) if len(measured) > 1 else {}
        names = (name for name in own if " at " not in name and LATENCY not in name)
        found |= {f"{name}{ON}{SOURCE} {number}": own[name] for name in names}
    return found


@torch.no_grad()
def on_probes(
    task: Task,
    model: nn.Module,
    original: nn.Module,
    probes: Sequence[Probe],
    metrics: Mapping[str, float],
    world: World = ONE_PROCESS,
) -> tuple[dict[str, float], list[Apart]]:
    """The sources' `metrics` with each probe's distance and the worst of all, and examples from
    the worst probes.
    """

    def distances(probe: Probe) -> list[float]:
        predicted, wanted = (task.predict(each, probe.batch) for each in (model, original))
        return list(task.loss.between(predicted, wanted).nan_to_num(torch.inf).tolist())

    found = defaultdict[str, list[tuple[float, Probe, int]]](list)
    for probe, each in zip(probes, world.map(distances, probes), strict=True):
        found[probe.name] += [(distance, probe, at) for at, distance in enumerate(each)]
    means = {name: sum(row[0] for row in rows) / len(rows) for name, rows in found.items()}
    examples = []
    for name in sorted(means, key=means.__getitem__, reverse=True)[:_EXAMPLES]:
        distance, probe, at = max(found[name], key=lambda row: row[0])
        if sample := probe.sample(at):
            examples.append(Apart(name, distance, sample))

    loss = task.loss.name
    joined = {**metrics} | {f"{loss}{ON}{name}": mean for name, mean in means.items()}
    worst = max(value for name, value in joined.items() if name.partition(ON)[0] == loss)
    return joined | {WORST + loss: worst}, examples
