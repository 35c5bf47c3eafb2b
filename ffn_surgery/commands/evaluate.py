"""`evaluate`: a converted model beside its original."""

from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.config import EvaluateOptions
from ffn_surgery.precision import choose_device
from ffn_surgery.progress import progress
from ffn_surgery.report.schema import Evaluation
from ffn_surgery.tasks.compare import compare
from ffn_surgery.tasks.task import Demand, count_tokens
from ffn_surgery.team import SOLO


def run(options: EvaluateOptions) -> Evaluation:
    device = choose_device(options.device)
    converted = Converted.open(options.converted, options)
    original_loader = converted.find_original(options.original)
    task = converted.loader.task()
    demand = Demand("evaluate", least_tokens=1, held_out_tokens=0)
    corpus = task.read(options, demand) if options.data else None
    original = converted.load_original(original_loader, device)
    model = converted.loader.model(device)
    task.check(original, options)
    corpus = corpus or task.sample(original, options, demand, SOLO)

    with progress("Evaluating", len(corpus.train)) as advance:
        metrics = compare(task, model, original, corpus.train, advance=advance)
    return Evaluation(data=corpus.source, tokens=count_tokens(corpus.train), metrics=metrics)
