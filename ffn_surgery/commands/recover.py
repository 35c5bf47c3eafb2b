"""`recover`: end-to-end distillation from the original, on one process or many."""

import time
from contextlib import nullcontext

from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.checkpoint.save import save
from ffn_surgery.config import RecoverOptions
from ffn_surgery.report.schema import Report, Stage, provenance
from ffn_surgery.surgery.plan import least_tokens
from ffn_surgery.tasks.batch import Demand, count_tokens
from ffn_surgery.team import Team
from ffn_surgery.training.launch import join
from ffn_surgery.training.loop import train


def run(options: RecoverOptions) -> Report:
    started = time.monotonic()
    converted = Converted.open(options.converted, options)
    loader, plan = converted.loader, converted.report.plan
    original_loader = converted.find_original(options.original)
    output = Output.checked(options.out, loader.source, original_loader.source)
    task, dtype = loader.task(options), loader.source.dtype
    demand = Demand.of(options, f"recover {len(converted.report.stages)}", least_tokens(plan))
    accelerator = join(options.device)
    team = Team(accelerator.process_index, accelerator.num_processes)

    with output.claimed() if team.rank == 0 else nullcontext():
        if team.rank == 0:
            output.require_space(plan.parameters_after * dtype.itemsize)
        prepare = task.read(demand)
        original = converted.load_original(original_loader, accelerator.device)
        model = loader.model(accelerator.device)
        corpus = prepare(original, team)

        outcome = train(model, original, task, corpus, dtype, options, accelerator, team)
        stage = Stage(
            command="recover",
            processes=team.size,
            tokens=outcome.tokens,
            held_out_tokens=count_tokens(corpus.held_out),
            before=outcome.before,
            after=outcome.after,
            curve=tuple(outcome.curve),
            seconds=time.monotonic() - started,
            **corpus.account(),
            **provenance(options),
        )
        report = converted.report.followed_by(stage)
        del original
        accelerator.free_memory()
        if team.rank == 0:
            save(model, loader, report, dtype, output, original_loader.source.folder)
    # The return of any process means that OUT exists.
    accelerator.wait_for_everyone()
    return report
