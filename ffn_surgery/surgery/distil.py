"""Replace a model's MLPs one by one, each fitted to make up for the errors of those before it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ffn_surgery.fit.block import fit_block
from ffn_surgery.fit.solve import ONE_JOB, OPEN_ENDED, PICTURES
from ffn_surgery.modeling_swiglu import graft
from ffn_surgery.precision import flushing_denormals, round_to
from ffn_surgery.progress import log, progress
from ffn_surgery.surgery.patching import sharing_weights
from ffn_surgery.surgery.replay import Replay, can_skip_finished
from ffn_surgery.surgery.rows import corrective_rows, own_rows, seen_inputs
from ffn_surgery.surgery.sensitivity import sensitivities
from ffn_surgery.surgery.site import BlockFit, Site
from ffn_surgery.surgery.verify import check_grafts, mlp_at
from ffn_surgery.tasks.batch import Batch, count_tokens
from ffn_surgery.tasks.task import Task

# Reading a layer's activations takes about as long as this many epochs of refinement.
_CAPTURE_COST = 1.7


@flushing_denormals()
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
    measured = sensitivities(original, task, batches, sites, generator)
    regular = [site for site in sites if not (site.routed or measured[site].irregular)]
    skip_finished = len(regular) == len(sites) and can_skip_finished(original, batches[0], sites)
    if not skip_finished:
        log("This model's layers cannot be run one at a time, so conversion will be slower.")
    converted = sharing_weights(original)
    teacher, student = (Replay(m, batches, sites, skip_finished) for m in (original, converted))

    fits = []
    seen: dict[Site, tuple[Tensor, Tensor]] = {}
    with (
        progress("Fitting blocks", len(sites) * (_CAPTURE_COST + epochs)) as advance,
        torch.no_grad(),
    ):
        for site in sites:
            mlp = mlp_at(original, site)
            if site in regular:
                rows = corrective_rows(
                    teacher,
                    student,
                    site,
                    mlp,
                    measured[site],
                    task,
                    lambda share: advance(share * _CAPTURE_COST),
                )
            else:
                if site not in seen:
                    experts = [s for s in sites if s.routed and s.layer == site.layer]
                    seen = seen_inputs(
                        teacher, experts if site.routed else [site], measured, generator
                    )
                rows = own_rows(site, mlp, seen, generator)
                advance(_CAPTURE_COST)
            fitted = fit_block(
                mlp,
                rows,
                measured.pop(site).metric.to(original.device),
                site.width,
                epochs,
                generator,
                lambda share: advance(share * epochs),
                caution=OPEN_ENDED if task.even else PICTURES if task.reads_images else ONE_JOB,
                budget=0 if task.even else count_tokens(batches),
            )
            del rows
            if fitted.refined_error >= fitted.solved_error:
                log(
                    f"Refining did not help {site.first}, so it gates nothing yet. Use more tokens."
                )
            # Rounded now, so that later blocks correct the rounding too.
            round_to(fitted.block, dtype)
            graft(converted, site.spec(), fitted.block)
            errors = {"solved_error": fitted.solved_error, "refined_error": fitted.refined_error}
            fits.append(BlockFit(path=site.first, **errors))
    check_grafts(converted, task.subject.probe.inputs, sites)
    return converted, fits
