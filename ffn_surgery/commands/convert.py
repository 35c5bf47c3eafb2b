"""`convert`: plan, read the data, distil layer by layer, measure, save."""

import time
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ffn_surgery.commands.inspect import planned
from ffn_surgery.commands.surgery import operate
from ffn_surgery.config import ConvertOptions
from ffn_surgery.data.batch import Sample, count_tokens
from ffn_surgery.data.dataset import StreamConfig
from ffn_surgery.data.prefetch import spare_workers
from ffn_surgery.data.stream import Stream
from ffn_surgery.errors import SurgeryError
from ffn_surgery.evaluation.assess import Apart, on_probes, on_sources
from ffn_surgery.evaluation.compare import values_of
from ffn_surgery.exporting.output import Output
from ffn_surgery.exporting.row_records import RowRecords
from ffn_surgery.exporting.save import save
from ffn_surgery.exporting.targets import TARGETS, as_written
from ffn_surgery.models.load import Loader, weights_sha256
from ffn_surgery.models.source import Source
from ffn_surgery.models.streaming import streaming_if_needed
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report import limits
from ffn_surgery.report.schema import (
    Metrics,
    Origin,
    Report,
    Stage,
    new_run_id,
    provenance,
)
from ffn_surgery.report.shown import describe, side_by_side
from ffn_surgery.runtime.device import choose_device, fast_products
from ffn_surgery.runtime.distributed import ONE_PROCESS, World, launched_processes, processes_here
from ffn_surgery.runtime.identity import identity
from ffn_surgery.runtime.memory import available_memory
from ffn_surgery.runtime.offload import Offload
from ffn_surgery.runtime.precision import Dtypes, round_to
from ffn_surgery.runtime.progress import log
from ffn_surgery.runtime.step_cache import StepCache
from ffn_surgery.surgery.estimate import estimate, least_activations, least_disk
from ffn_surgery.surgery.plan import least_tokens, require_sites
from ffn_surgery.surgery.sensitivity import Calibration, within_memory
from ffn_surgery.surgery.site import CUSTOM
from ffn_surgery.surgery.verify import check_mlps
from ffn_surgery.tasks.choose import choose_tasks
from ffn_surgery.training.launch import joined


def run(options: ConvertOptions) -> Report:
    if launched_processes() == 1:
        return _convert(options, choose_device(options.device), ONE_PROCESS)
    with joined(options.device) as cluster:
        return _convert(options, cluster.device, cluster.world)


def _convert(options: ConvertOptions, device: torch.device, world: World) -> Report:
    started = time.monotonic()
    limits.require_known(options)
    source = Source.locate(options.model, options.revision, options.trust_remote_code)
    if source.is_converted:
        raise SurgeryError(
            f"{source.name} is already converted.",
            "To improve it, run `python -m ffn_surgery recover` on it; or convert its original.",
        )
    output = Output.checked(options.out, source)
    loader = Loader(source)
    plan, options = planned(loader, options)
    require_sites(plan)
    task = next(iter(tasks := choose_tasks(loader, options)))
    memory = (options.memory or available_memory()) // processes_here()
    cost = estimate(plan, loader, options.model_copy(update={"memory": memory}), device)
    offload = Offload(output.work, cost.weights_on_disk)
    cache, workers = StepCache(output.finished_steps, world), spare_workers(device, world)
    where: dict[str, Any] = {
        "world": world,
        "workers": workers,
        "folder": output.work,
        "cache": cache,
    }
    breadth = task.breadth(options.breadth, RECIPE.convert_breadth)
    how = where | {"breadth": breadth, "scored": limits.need_labels(options)}
    stream = Stream(StreamConfig.of(options, "convert", least_tokens(plan), **how), tasks)

    def fit(samples: list[Sample]) -> tuple[PreTrainedModel, Dtypes, Report]:
        original = loader.model(device, offload)
        dtypes = loader.dtypes(original)
        check_mlps(original, loader.probe.inputs, plan.sites)
        origin = Origin(
            name=None if source.folder else source.name,
            revision=source.revision,
            weights_sha256=weights_sha256(original),
            **loader.for_the_card,
        )
        log(f"Converting {len(plan.sites)} MLPs of {source.name} on {device}")
        if plan.skipped:
            log(f"{len(plan.skipped)} other parts stay as they are; `inspect` says why.")

        cache.depends_on(origin.weights_sha256, identity(options), asdict(RECIPE))
        with fast_products(device):
            data = stream.start(original)
        needed = least_activations(plan, count_tokens(data.batches))
        world.all_gather(lambda: output.require_space(needed))
        on = Calibration(task, data.batches, plan.sites, options.seed, offload, cache, world)
        if len((on := within_memory(original, on)).batches) > len(data.batches):
            stream.measure_in_parts(max(batch.tokens for batch in on.batches))
        for batch in on.batches:
            cache.depends_on(batch.load())

        def on_data(model: nn.Module) -> Metrics:
            return values_of(on_sources(model, original, stream.measured, world))

        def assess(model: nn.Module) -> tuple[Metrics, list[Apart]]:
            return on_probes(task, model, original, stream.probes, on_data(model), world)

        measure = (lambda model: assess(model)[0]) if limits.need_probes(options) else on_data
        model, widths, blocks = operate(original, on, dtypes, options, measure)
        final = as_written(plan.with_widths(widths), loader, plan.format)
        model = TARGETS[plan.format].model(model, final, loader.probe.inputs, dtypes)
        if final.format != CUSTOM:
            round_to(model, dtypes)
        after, apart = assess(model)
        old, new = (describe(task, each, samples, apart) for each in (original, model))
        stage = Stage(
            command="convert",
            run_id=new_run_id(),
            processes=world.size,
            tokens=count_tokens(data.batches),
            held_out_tokens=count_tokens(data.held_out),
            after=after,
            missed=limits.missed(after, options),
            recipe=asdict(RECIPE),
            seconds=time.monotonic() - started,
            **side_by_side(samples, apart, old, new),
            **blocks,
            **stream.account(),
            **provenance(options),
        )
        return model, dtypes, Report(origin=origin, plan=final, stages=(stage,))

    def finish(model: PreTrainedModel, dtypes: Dtypes, report: Report) -> Report:
        report = save(model, loader, report, dtypes, output, offload=offload)
        RowRecords(output.work).write(report.last_fit.run_id, stream.rows)
        output.publish(source.folder)
        cache.discard()
        return report

    with output.claimed(world), offload.trimmer.running(), stream:
        samples = task.samples(options.sample, stream.datasets[0])
        world.all_gather(lambda: output.require_space(least_disk(plan, loader.weights.dtype, cost)))
        if cost.weights_on_disk:
            log("The weights do not fit in memory, so they are read from disk as they are needed.")
        with streaming_if_needed(device, 4 * (plan.parameters_before + plan.block_parameters)):
            fitted = fit(samples)
        return world.on_main(lambda: finish(*fitted))
