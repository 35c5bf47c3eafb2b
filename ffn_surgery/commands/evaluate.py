"""`evaluate`: a converted model beside its original, or any other model alone."""

from ffn_surgery.config import EvaluateOptions
from ffn_surgery.data.batch import count_tokens
from ffn_surgery.data.dataset import StreamConfig
from ffn_surgery.data.history import History
from ffn_surgery.data.prefetch import spare_workers
from ffn_surgery.data.stream import Stream
from ffn_surgery.errors import SurgeryError
from ffn_surgery.evaluation.assess import on_probes, on_sources
from ffn_surgery.exporting.converted import Converted
from ffn_surgery.models.load import Loader, weights_sha256
from ffn_surgery.models.source import Source
from ffn_surgery.report import doubts
from ffn_surgery.report.limits import missed, require_known
from ffn_surgery.report.schema import Evaluation, provenance
from ffn_surgery.report.shown import describe, side_by_side
from ffn_surgery.runtime.device import choose_device
from ffn_surgery.runtime.distributed import ONE_PROCESS
from ffn_surgery.runtime.progress import log, progress
from ffn_surgery.tasks.choose import choose_tasks

# Writing text is slow, and a model's own text has no published figure to match.
_GENERATED_TOKENS = 32_768


def run(options: EvaluateOptions) -> Evaluation:
    require_known(options)
    device = choose_device(options.device)
    source = Source.locate(options.converted, options.revision, options.trust_remote_code, True)
    is_converted = source.base_of_adapter(options.base).is_converted
    if options.original and not is_converted:
        raise SurgeryError(
            f"{source.name} is not a converted model.", "Leave out --original to measure it alone."
        )
    converted = Converted.of(source, options.base) if is_converted or source.is_adapter else None
    original_loader = converted and converted.comparable_original(options.original)
    if isinstance(original_loader, SurgeryError):
        log(f"{original_loader.cause} It is measured alone.")
        original_loader = None
    loader = converted.loader if converted else Loader(source)
    task = next(iter(tasks := choose_tasks(loader, options)))
    history = converted.row_records.history(converted.report) if converted else History()
    tokens = options.tokens
    if not options.data and "tokens" not in options.model_fields_set:
        tokens = _GENERATED_TOKENS
    config = StreamConfig(
        "evaluate",
        tokens,
        history=history,
        has_probes=bool(original_loader),
        workers=spare_workers(device),
    )

    with Stream(config, tasks) as stream:
        original = None
        if converted and original_loader:
            original = original_loader.model(device)
            converted.require_original(original_loader, weights_sha256(original))
        model = loader.model(device)
        batches = stream.start(model if original is None else original).batches
        with progress("Evaluating", len(batches)) as advance:
            statistics = on_sources(model, original, stream.measured, ONE_PROCESS, advance)
        metrics, differences = {name: each.value for name, each in statistics.items()}, ()
        if original is not None:
            metrics, apart = on_probes(task, model, original, stream.probes, metrics)
            old, new = (describe(task, each, (), apart) for each in (original, model))
            differences = side_by_side((), apart, old, new)["differences"]

    metrics["parameters"] = model.num_parameters()
    if original is not None:
        metrics["original_parameters"] = original.num_parameters()
    sha256, report = weights_sha256(model), converted.report if converted else None
    # Nothing is known of the rows on which something else trained the model.
    is_ours = (
        report is not None
        and report.lineage == report.stages
        and not report.is_of_other_weights(sha256)
    )
    evaluation = Evaluation(
        task=task.name,
        tokens=count_tokens(batches),
        examples=sum(batch.examples for batch in batches),
        labelled=sum(label is not None for batch in batches for label in batch.labels),
        metrics=metrics,
        intervals={name: span for name, each in statistics.items() if (span := each.interval())},
        differences=differences,
        missed=missed(metrics, options),
        weights_sha256=sha256,
        overlap_checked=is_ours and (history.is_whole or not options.data),
        without_original=bool(converted) and original is None,
        is_tuned=report is not None and report.is_tuned(sha256),
        **stream.account(),
        **provenance(options),
    )
    evaluation = report.checked(evaluation) if report else evaluation
    for doubt in doubts.of_evaluation(evaluation):
        log(doubt)
    return evaluation
