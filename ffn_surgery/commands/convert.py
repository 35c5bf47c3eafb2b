"""`convert`: plan, read the data, distil layer by layer, measure, save."""

import time

import torch
from transformers import PreTrainedModel

from ffn_surgery.checkpoint.load import Loader, weights_sha256
from ffn_surgery.checkpoint.native import as_native
from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.row_records import RowRecords
from ffn_surgery.checkpoint.save import save
from ffn_surgery.checkpoint.source import Source
from ffn_surgery.config import INCIDENTAL, ConvertOptions
from ffn_surgery.data.history import UsedRows
from ffn_surgery.errors import SurgeryError
from ffn_surgery.journal import Journal
from ffn_surgery.memory import available_memory
from ffn_surgery.precision import Dtypes, choose_device
from ffn_surgery.products import fast_products
from ffn_surgery.progress import log
from ffn_surgery.report.samples import outputs, side_by_side
from ffn_surgery.report.schema import Origin, Report, Stage, new_run_id, provenance
from ffn_surgery.scratch import Scratch
from ffn_surgery.surgery.distil import distil
from ffn_surgery.surgery.estimate import least_disk
from ffn_surgery.surgery.plan import least_tokens, require_sites
from ffn_surgery.surgery.streaming import streaming_if_needed
from ffn_surgery.surgery.verify import check_mlps
from ffn_surgery.tasks.batch import Demand, count_tokens
from ffn_surgery.tasks.compare import compare
from ffn_surgery.tasks.task import Prepare
from ffn_surgery.team import SOLO, Team
from ffn_surgery.training.launch import joined, launched_processes, processes_here

# A run resumes even if these changed. The weights and the data count by their content.
_MAY_DIFFER = INCIDENTAL | {"model", "revision", "data", "labels_are"}
# The earliest release whose finished steps this one can go on from.
_STEPS_OF_RELEASE = "0.6.0"


def run(options: ConvertOptions) -> Report:
    if launched_processes() == 1:
        return _convert(options, choose_device(options.device), SOLO)
    with joined(options.device) as cluster:
        return _convert(options, cluster.device, cluster.team)


def _convert(options: ConvertOptions, device: torch.device, team: Team) -> Report:
    started = time.monotonic()
    source = Source.locate(options.model, options.revision, options.trust_remote_code)
    if source.is_converted:
        raise SurgeryError(
            f"{source.name} is already converted.",
            "To improve it, run `python -m ffn_surgery recover` on it; or convert its original.",
        )
    output = Output.checked(options.out, source)
    loader = Loader(source)
    plan = loader.plan(options)
    require_sites(plan)
    options = loader.budgeted(options)
    task = loader.task(options)
    memory = (options.memory or available_memory()) // processes_here()
    cost = loader.estimate(plan, options.model_copy(update={"memory": memory}), device)
    scratch, journal = Scratch(output.work, cost.weights_on_disk), Journal(output.journal, team)
    demand = Demand.of(
        options, "convert", least_tokens(plan), scratch=scratch, journal=journal, varied=True
    )

    def fit(prepare: Prepare) -> tuple[PreTrainedModel, Dtypes, Report, UsedRows]:
        original = loader.model(device, scratch)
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

        journal.depends_on(
            origin.weights_sha256, _STEPS_OF_RELEASE, options.model_dump(exclude=_MAY_DIFFER)
        )
        with fast_products(device):
            corpus = prepare(original, team)
        journal.depends_on([batch.inputs for batch in corpus.train])
        how = dtypes, options.epochs, options.seed, scratch, journal, team
        model, fits = distil(original, task, corpus.train, plan.sites, *how)
        model = as_native(model, plan, loader.probe.inputs, dtypes)
        stage = Stage(
            command="convert",
            run_id=new_run_id(),
            processes=team.size,
            tokens=count_tokens(corpus.train),
            held_out_tokens=count_tokens(corpus.held_out),
            after=compare(task, model, original, corpus.held_out, team),
            blocks=tuple(fits),
            samples=side_by_side(
                corpus.samples, *(outputs(task, each, corpus.samples) for each in (original, model))
            ),
            seconds=time.monotonic() - started,
            **corpus.account(),
            **provenance(options),
        )
        return model, dtypes, Report(origin=origin, plan=plan, stages=(stage,)), corpus.rows

    def finish(model: PreTrainedModel, dtypes: Dtypes, report: Report, rows: UsedRows) -> Report:
        report = save(model, loader, report, dtypes, output, scratch=scratch)
        RowRecords(output.work).write(report.last_fit.run_id, rows)
        output.publish(source.folder)
        journal.discard()
        return report

    with output.claimed(team), scratch.trimmer.running():
        prepare = task.read(demand)
        team.each(lambda: output.require_space(least_disk(plan, loader.weights.dtype, cost)))
        if cost.weights_on_disk:
            log("The weights do not fit in memory, so they are read from disk as they are needed.")
        with streaming_if_needed(device, 4 * (plan.parameters_before + plan.block_parameters)):
            fitted = fit(prepare)
        return team.first(lambda: finish(*fitted))
