"""Replace a model's MLPs one by one, each fitted to make up for the errors of those before it."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from ffn_surgery.errors import SurgeryError
from ffn_surgery.fit.block import fit_block
from ffn_surgery.fit.problem import Rows
from ffn_surgery.modeling_swiglu import graft
from ffn_surgery.precision import round_to
from ffn_surgery.progress import Advance, log, progress
from ffn_surgery.surgery.fisher import fisher_metrics
from ffn_surgery.surgery.patching import sharing_weights
from ffn_surgery.surgery.probe import probe_inputs
from ffn_surgery.surgery.replay import Replay, can_skip_finished
from ffn_surgery.surgery.site import BlockFit, Site
from ffn_surgery.surgery.verify import check_grafts, mlp_at
from ffn_surgery.tasks.task import Batch, Task, count_tokens

# Reading a layer's activations takes about as long as this many epochs of refinement.
_CAPTURE_COST = 1.7
# No row counts for more than this many typical rows, even if its stream is nearly constant.
_HEAVIEST_ROW = 10


def distil(
    original: PreTrainedModel,
    task: Task,
    batches: Sequence[Batch],
    sites: Sequence[Site],
    dtype: torch.dtype,
    epochs: float,
    seed: int,
) -> tuple[PreTrainedModel, list[BlockFit]]:
    """The converted model, which shares all its other weights with the unchanged original."""
    generator = torch.Generator().manual_seed(seed)
    skip_finished = can_skip_finished(original, batches[0], sites)
    if not skip_finished:
        log("This model's layers cannot be run one at a time, so conversion will be slower.")
    metrics = fisher_metrics(original, task, batches, sites, generator)
    converted = sharing_weights(original)
    teacher, student = (Replay(m, batches, sites, skip_finished) for m in (original, converted))

    fits = []
    with progress("Fitting blocks", len(sites) * (_CAPTURE_COST + epochs)) as advance:
        for site in sites:
            rows = _rows(teacher, student, site, lambda share: advance(share * _CAPTURE_COST))
            fitted = fit_block(
                mlp_at(original, site),
                rows,
                metrics.pop(site).to(original.device),
                site.width,
                epochs,
                generator,
                lambda share: advance(share * epochs),
            )
            del rows
            if fitted.refined_error >= fitted.solved_error:
                log(
                    f"Refining did not help {site.first}, so it gates nothing yet. Use more tokens."
                )
            # Rounded now, so that later blocks correct the rounding too.
            round_to(fitted.block, dtype)
            graft(converted.base_model, site.spec(), fitted.block)
            errors = {"solved_error": fitted.solved_error, "refined_error": fitted.refined_error}
            fits.append(BlockFit(path=site.first, **errors))
    check_grafts(converted, probe_inputs(converted), sites)
    return converted, fits


def _rows(teacher: Replay, student: Replay, site: Site, advance: Advance) -> Rows:
    """The student's inputs, and the outputs that would put it back on the teacher's stream."""
    total, device = count_tokens(teacher.batches), teacher.model.device
    inputs, targets = (torch.empty(total, site.features, device=device) for _ in range(2))
    variance = torch.empty(total, device=device)
    start = 0
    for wanted, have in zip(teacher.read(site), student.read(site, without_mlp=True), strict=True):
        if not all(tensor.sum().isfinite() for tensor in (*wanted, *have)):
            raise SurgeryError(
                f"The activations at {site.first} are not finite; nothing was saved.",
                "Check that the original model runs on this data, or try a lower --max-length.",
            )
        span = slice(start, start := start + len(have.inputs))
        inputs[span], targets[span] = have.inputs, wanted.stream - have.stream
        variance[span] = wanted.stream.var(1)
        advance(len(have.inputs) / total)
    # Norms divide the stream by its spread, so an error matters less where that is large.
    typical = variance.median().clamp(min=1e-12)
    return Rows(inputs, targets, (typical / variance).clamp(max=_HEAVIEST_ROW))
